# Shards:    docker build -t pserver .
# The demo:  docker build -t pserver-demo --build-arg EXTRAS=demo .

FROM python:3.12-slim AS build
# Extras of pserver, set apart by commas; and further requirements, by spaces.
ARG EXTRAS=""
ARG PACKAGES=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /source
COPY pyproject.toml README.md ./
COPY proto proto
COPY optimizers optimizers
COPY pserver pserver
COPY trainer_client trainer_client
RUN python -m venv --without-pip /opt/pserver \
    && python -m pip --python /opt/pserver/bin/python install ".${EXTRAS:+[$EXTRAS]}" $PACKAGES

FROM python:3.12-slim
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home pserver \
    && install -d -o pserver -g pserver /checkpoints
COPY --from=build /opt/pserver /opt/pserver
COPY examples/digits.py /app/
ENV PATH=/opt/pserver/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
USER 10001:10001
# gRPC, and the direct lanes.
ENV PSERVER_LISTEN=0.0.0.0:7164 PSERVER_LANE_PORT=7165
EXPOSE 7164 7165
CMD ["pserver", "serve"]
