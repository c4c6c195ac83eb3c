# NOT BUILT BY DOCKER: the tests install the same package on Debian 12, and check these flags.
#
#   ./run package deb && docker build -t offloadd -f deploy/examples/Dockerfile build/dist
#   docker run -d -v /run/offloadd:/run/offloadd --memory 512g --stop-timeout 300 offloadd
#   docker run --gpus all -v /run/offloadd:/run/offloadd TRAINER_IMAGE ...
#
# Trainers need no shared IPC namespace and no larger /dev/shm. A container has no descriptor
# store, so its jobs end with it: where you can, run the service on the host and mount its folder.
FROM debian:12-slim
COPY offloadd_*.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends systemd-standalone-sysusers /tmp/offloadd_*.deb \
    && rm -rf /tmp/offloadd_*.deb /var/lib/apt/lists/*
HEALTHCHECK CMD ["offloadctl", "status"]
ENTRYPOINT ["offloadd"]
CMD ["--socket", "/run/offloadd/offloadd.sock", "--socket-mode", "666"]
