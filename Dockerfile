FROM python:3.12-slim AS build
RUN python -m venv /opt/pdproxy
COPY . /source
RUN /opt/pdproxy/bin/pip install --no-cache-dir "/source[events,otel]"

FROM python:3.12-slim
COPY --from=build /opt/pdproxy /opt/pdproxy
RUN useradd --system --uid 10001 --no-create-home pdproxy
USER 10001
ENV PATH=/opt/pdproxy/bin:$PATH PDPROXY_HOST=0.0.0.0 PDPROXY_ADMIN_HOST=0.0.0.0
EXPOSE 8000 29000
CMD ["pdproxy", "serve"]
