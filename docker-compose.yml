# `docker compose up` trains the digits demo. docs/deployment.md has the rest.
name: pserver

x-confined: &confined
  init: true # as process 1, Python would ignore SIGTERM
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-job: &job
  PSERVER_ADDRESS: etcd://etcd:2379/digits
  PSERVER_TOKEN: ${PSERVER_TOKEN:-}

services:
  etcd:
    image: gcr.io/etcd-development/etcd:v3.6.16
    command:
      - /usr/local/bin/etcd
      - --data-dir=/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --logger=zap
      - --log-level=error
    volumes: ["etcd:/etcd"]
    healthcheck:
      test: [CMD, /usr/local/bin/etcdctl, endpoint, health]
      interval: 2s
      retries: 30
    restart: on-failure

  # Five alike: the first two to reach etcd become the shards, two their backups, and one a spare.
  shard:
    <<: *confined
    build: .
    # Without a token, only the network below keeps others out.
    command: [pserver, serve, --insecure]
    environment:
      <<: *job
      PSERVER_ETCD: etcd://etcd:2379/digits
      PSERVER_SHARDS: ${SHARDS:-2}
      PSERVER_BACKUPS: ${BACKUPS:-1}
      PSERVER_CHECKPOINT_DIR: /checkpoints
      PSERVER_CHECKPOINT_EVERY: ${CHECKPOINT_EVERY:-2} # seconds; the demo is short
    volumes: ["checkpoints:/checkpoints"]
    deploy:
      replicas: 5
    healthcheck:
      test: [CMD, pserver, health]
      interval: 5s
      timeout: 20s
      start_period: 10m # for restoring a large checkpoint
    depends_on:
      etcd: { condition: service_healthy }
    restart: on-failure # and comes back as the spare
    stop_grace_period: 2m # for the last checkpoint

  trainer:
    <<: *confined
    build:
      context: .
      args: { EXTRAS: demo }
    # The pause stands in for a real model's arithmetic, and leaves time to kill a shard.
    command: [python, digits.py, "--steps=${STEPS:-1000}", "--pause=${PAUSE:-0.01}"]
    environment:
      <<: *job
      OMP_NUM_THREADS: 1
    deploy:
      replicas: 2
    depends_on:
      shard: { condition: service_healthy }

networks:
  default:
    internal: true # no way out, and no port can be published

volumes:
  checkpoints:
  etcd:
