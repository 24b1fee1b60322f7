# Unbuilt: this file has never been through a Docker engine. docs/serving.md says how to run it.
FROM python:3.12-slim AS build
COPY pyproject.toml README.md LICENSE NOTICE /source/
COPY src /source/src
RUN python -m venv /opt/surefoot && /opt/surefoot/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/surefoot /opt/surefoot
# Loopback can't be reached from outside a container. So it starts only with SUREFOOT_SERVE_KEY, or with --open.
ENV PATH=/opt/surefoot/bin:$PATH SUREFOOT_HOST=0.0.0.0 SUREFOOT_PORT=8400
RUN useradd --uid 10001 --create-home surefoot
USER 10001
WORKDIR /home/surefoot
# The state goes here. A volume that is mounted on the folder takes its owner.
RUN mkdir -p -m 700 .local/state/surefoot
EXPOSE 8400
HEALTHCHECK CMD ["python", "-c", "import os, urllib.request as u; u.urlopen(f'http://127.0.0.1:{os.environ[\"SUREFOOT_PORT\"]}/health', timeout=5)"]
ENTRYPOINT ["surefoot", "serve"]
