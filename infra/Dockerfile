# From the top of the source: docker build -f infra/Dockerfile -t dunnage .
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS build
ARG EXTRAS=kubernetes,nkeys,oci,openstack,otel
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY schemas schemas
COPY services services
RUN python -m venv /opt/dunnage \
    && /opt/dunnage/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${PYTHON}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin dunnage
COPY --from=build /opt/dunnage /opt/dunnage
# Each of NumPy's idle threads would count against a CPU limit.
ENV PATH=/opt/dunnage/bin:$PATH PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /tmp
EXPOSE 8480
ENTRYPOINT ["dunnage"]
CMD ["--help"]
