# Adds the DICOM ports to docker-compose.yml. They are separate because they limit a host to one worker.
services:
  worker:
    command: worker --watch "${CTLOC_SCANS:-/srv/scans}" ${CTLOC_WORKER_OPTIONS:-}
    ports:
      - 11112:11112  # for --receive 0.0.0.0:11112
      - ${CTLOC_DICOM_MOVE_PORT:-11113}:${CTLOC_DICOM_MOVE_PORT:-11113}
