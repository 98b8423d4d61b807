# From the top of the checkout: docker build -f deploy/Dockerfile -t ranklink:0.1.0 .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ libibverbs-dev make
COPY . /src
RUN python /src/deploy/constraints.py >/constraints.txt && python -m venv /opt/ranklink \
    && /opt/ranklink/bin/pip install --no-cache-dir --constraint /constraints.txt /src

FROM python:3.11-slim-bookworm
# These libraries are loaded only on a host with an RDMA device.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /opt/ranklink /opt/ranklink
COPY clients/examples /opt/ranklink/examples
ENV PATH=/opt/ranklink/bin:$PATH
ENTRYPOINT ["ranklinkd"]
