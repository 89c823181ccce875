from lockstep.run.loading import load, load_data

load("outputs/a/checkpoints/best.ckpt").net.save_pretrained("my-model")
data = load_data("outputs/a/checkpoints/best.ckpt")
data.load_tokenizer_and_config()
data.tokenizer.save_pretrained("my-model")
