# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# It needs an NVIDIA driver for CUDA 12, and the NVIDIA Container Toolkit.
services:
  shard:
    build:
      args:
        EXTRAS: cuda12
        PACKAGES: cupy-cuda12x[ctk]>=14 # with CUDA's libraries, which the slim image lacks
    environment:
      PSERVER_DEVICE: cuda # unlike "auto", it fails if there is no GPU
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
