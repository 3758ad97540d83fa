# The image for the hub, the node and the CLI. Build it from the repository's root:
#   docker build --file deploy/Dockerfile --tag fedledger .
FROM python:3.14-slim AS build
ARG EXTRAS=s3
WORKDIR /source
COPY . .
RUN python -m venv /opt/fedledger \
    && /opt/fedledger/bin/pip install --no-cache-dir --constraint requirements/dev.txt ".[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/fedledger /opt/fedledger
RUN useradd --uid 1000 --user-group fedledger && install -d -o 1000 -g 1000 -m 700 /data
# Numba's cache is on the data volume, in a hidden directory, which backups exclude.
ENV PATH=/opt/fedledger/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/data/.kernels
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["fedledger"]
