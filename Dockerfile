ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
# Numba is two fifths of the whole, and only replay uses it.
RUN python -m venv --without-pip /opt/gpuyard \
    && python -m pip --python /opt/gpuyard/bin/python install --no-cache-dir \
        --constraint constraints.txt '.[aws]' \
    && python -m pip --python /opt/gpuyard/bin/python uninstall --yes numba llvmlite

FROM ${BASE}
LABEL org.opencontainers.image.title="gpuyard" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/gpuyard /opt/gpuyard
ENV PATH=/opt/gpuyard/bin:$PATH \
    HOME=/tmp \
    PYTHONUNBUFFERED=1
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
EXPOSE 8420 8443
ENTRYPOINT ["gpuyard"]
CMD ["run"]
