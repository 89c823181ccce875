# One image for the CPU and for CUDA: torch's wheels bring the CUDA libraries, and `--gpus all` brings the driver.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# g++ is for compile=true, and for trainer.deterministic on CUDA. git is for requirements that are git URLs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git tini \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /app

# Several GB, so they get a layer that a change to the code leaves alone.
COPY requirements.txt .
RUN python -m venv /opt/venv \
    && grep -vE '^(-e |lockstep-lightning )' requirements.txt > /tmp/pins.txt \
    && pip install -r /tmp/pins.txt

COPY . .
RUN pip install -r requirements.txt

# `docker run --user` may name a uid with no passwd entry. It needs a home for caches, and torch asks for its name.
ENV HOME=/home/app USER=app
RUN useradd --uid 1000 --home-dir $HOME app \
    && chmod -R a+rX /app \
    && install -d -m 1777 /app /app/outputs /app/data $HOME $HOME/.cache
USER 1000:1000

# Without an init, the kernel would drop a `docker stop` that arrives while Python is still importing.
ENTRYPOINT ["tini", "-s", "--", "sh", "/app/entrypoint.sh"]
CMD []
