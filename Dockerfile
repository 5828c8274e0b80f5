# The server and one back end, with no PyTorch and no export tools. See docs/serving.md.
FROM python:3.14-slim AS install
# The extra that installs a back end: tensorrt, tensorrt-rtx, cuda or cpu.
ARG BACKEND=tensorrt
# Engines load only in the exact version that built them.
ARG TENSORRT_VERSION
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY runtime runtime
COPY export export
COPY calibration calibration
COPY cli cli
RUN case "$BACKEND" in tensorrt*) \
        pin="$BACKEND==${TENSORRT_VERSION:?give it with --build-arg, as fewstep inspect BUNDLE shows it}";; \
    esac \
    && python -m venv /opt/fewstep \
    && /opt/fewstep/bin/pip install --no-cache-dir ".[server,$BACKEND]" $pin

FROM python:3.14-slim
COPY --from=install /opt/fewstep /opt/fewstep
RUN useradd --create-home --uid 10001 fewstep
USER 10001
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["/opt/fewstep/bin/fewstep", "serve", "/bundle", "--host", "0.0.0.0"]
