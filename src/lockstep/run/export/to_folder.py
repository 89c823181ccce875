"""`lockstep export` for a model that is written as a folder: write it aside, check it, and move it into place."""

from pathlib import Path
from tempfile import TemporaryDirectory

from lockstep import UsageError
from lockstep.run.exporter import TOLERANCE, FolderExporter, largest_gap


def export_folder(exporter: FolderExporter, output: Path, merge: bool) -> None:
    expected = exporter.outputs()  # first, since writing may change the model
    # On the output's file system, where a move is all or nothing.
    nearest = next(parent for parent in output.absolute().parents if parent.exists())
    try:
        with TemporaryDirectory(prefix=f".{output.name}.", suffix=".partial", dir=nearest) as aside:
            folder = Path(aside, output.name)
            folder.mkdir()
            exporter.write(folder, merge)
            gap = largest_gap(exporter.outputs_of(folder, merge), expected)
            if not gap <= TOLERANCE:
                raise UsageError(
                    f"Loaded again, the exported model differs from the trained one by {gap:.1e} of its output, "
                    "so nothing was written."
                )
            files = [path for path in folder.rglob("*") if path.is_file()]
            size = sum(file.stat().st_size for file in files)
            for file in files:  # safetensors ignores the umask, and lets only the owner read
                file.chmod(folder.stat().st_mode & 0o666)
            output.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(output)  # which fails if a file or a folder with files has appeared there meanwhile
    except UsageError:
        raise
    except Exception as error:  # the libraries that write weights report a full disk in types of their own
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"Cannot write {output} and load it again ({cause}). Nothing was written.") from error
    print(f"Wrote {output} ({size / 1e6:,.1f} MB). Loaded again, it is within {gap:.1e} of the model's output.")
