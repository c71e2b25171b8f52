# A PostgreSQL server with pgvector, ctloc's workers and its viewer.
# See docs/database.md, docs/ingestion.md and docs/http.md.
name: ctloc

x-environment: &environment
  CTLOC_DATABASE_URL: postgresql://ctloc@db/ctloc
  PGPASSWORD: ${CTLOC_DB_PASSWORD}
  # Passed on from your own environment, where they are set.
  CTLOC_PATIENT_KEY:
  CTLOC_STARTER:
  CTLOC_DICOMWEB_SERVER:
  CTLOC_DICOMWEB_USER:
  CTLOC_DICOMWEB_PASSWORD:
  CTLOC_DICOMWEB_TOKEN:
  CTLOC_DICOM_TITLE:
  # These name files on the host, which are mounted below.
  CTLOC_DICOMWEB_TOKEN_FILE: ${CTLOC_DICOMWEB_TOKEN_FILE:+/run/ctloc/token}
  REQUESTS_CA_BUNDLE: ${REQUESTS_CA_BUNDLE:+/run/ctloc/ca-bundle}

x-volumes: &volumes
  - home:/var/lib/ctloc
  # The same path inside and outside, so that `ctloc fetch` on the host finds the images.
  - ${CTLOC_SCANS:-/srv/scans}:${CTLOC_SCANS:-/srv/scans}:ro
  - {type: bind, source: "${CTLOC_DICOMWEB_TOKEN_FILE:-/dev/null}", target: /run/ctloc/token, read_only: true}
  - {type: bind, source: "${REQUESTS_CA_BUNDLE:-/dev/null}", target: /run/ctloc/ca-bundle, read_only: true}

services:
  db:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: ctloc
      POSTGRES_DB: ctloc
      POSTGRES_PASSWORD: ${CTLOC_DB_PASSWORD:?set CTLOC_DB_PASSWORD to a password of your own}
    command:
      - postgres
      - --shared_buffers=256MB
      - --maintenance_work_mem=512MB
      - --jit=off
      # Statements and error messages can quote a path, and a path can hold a name.
      - --log_min_messages=log
      - --log_min_error_statement=panic
      - --log_error_verbosity=terse
      - --log_parameter_max_length=0
    shm_size: 1gb  # a parallel HNSW build holds maintenance_work_mem in shared memory
    ports:
      - 127.0.0.1:${CTLOC_DB_PORT:-5432}:5432
    volumes:
      - db:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the image's set-up server answers on the socket before the real one starts.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=ctloc, --dbname=ctloc]
      interval: 2s
      timeout: 3s
      retries: 30

  worker:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 2m  # time for the running job to end
    depends_on:
      db:
        condition: service_healthy
    command: [worker, --watch, "${CTLOC_SCANS:-/srv/scans}"]
    environment:
      <<: *environment
      CTLOC_DICOM_MOVE_PORT:  # docker-compose.dicom.yml publishes it
      CTLOC_DICOM_MOVE_FROM:
    volumes: *volumes

  web:
    profiles: [web]  # started only by name: docker compose up web
    build: .
    init: true
    restart: unless-stopped
    depends_on:
      db:
        condition: service_healthy
    # Without a token of yours the server would make one, and print it into the container's log.
    entrypoint: [sh, -c, ': "$${CTLOC_TOKEN:?set it to a token of your own}" && exec ctloc "$$@"', ctloc]
    command: [serve, --host, 0.0.0.0]
    environment:
      <<: *environment
      CTLOC_TOKEN:
    ports:
      - 127.0.0.1:${CTLOC_WEB_PORT:-8765}:8765
    volumes: *volumes

volumes:
  db:
  home:
