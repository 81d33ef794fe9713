FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/emserve \
    && /opt/emserve/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home emserve && install --directory --owner emserve /data
COPY --from=build /opt/emserve /opt/emserve
ENV PATH=/opt/emserve/bin:$PATH EMSERVE_DATA_DIR=/data
USER emserve
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["emserve"]
CMD ["up", "--host", "0.0.0.0"]
