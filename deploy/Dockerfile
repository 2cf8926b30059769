# Both images, built from the repository's root:
#   docker build -f deploy/Dockerfile -t logparity:0.1.0 .
#   docker build -f deploy/Dockerfile -t logparity-engine:0.1.0 --target engine .

FROM python:3.11-slim-trixie AS base
# A new named volume takes its owner from the image's folder.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp logparity \
    && install -d -o logparity -g logparity /cache
ENV PATH=/opt/logparity/bin:$PATH \
    HOME=/tmp \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_UPDATE_CHECK=1 \
    LOGPARITY_HOST=0.0.0.0 \
    LOGPARITY_PORT=8080
EXPOSE 8080
# http.client, because urllib would follow a proxy variable away from loopback.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['LOGPARITY_PORT'])); \
    c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["logparity"]
CMD ["serve"]


FROM base AS proxy-build
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/logparity \
    && pip --python /opt/logparity/bin/python install --no-cache-dir --constraint constraints.txt .


FROM base AS engine-build
WORKDIR /src
COPY . .
# torch's wheel brings the CUDA libraries and Triton.
RUN python -m venv --without-pip /opt/logparity \
    && pip --python /opt/logparity/bin/python install --no-cache-dir --constraint constraints.txt ".[engine]"


FROM base AS engine
# Triton compiles C at run time. Debian removes superseded versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=engine-build /opt/logparity /opt/logparity
# Triton loads libraries from under HOME, which a noexec /tmp forbids. Some clusters mount the driver in /usr/local.
ENV HOME=/cache \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


# Last, so that it is the default target.
FROM base AS proxy
COPY --from=proxy-build /opt/logparity /opt/logparity
USER 10001:10001
