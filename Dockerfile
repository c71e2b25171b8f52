# ctloc as a worker for a PostgreSQL server of your own. See docs/database.md.
FROM python:3.14-slim AS build
COPY . /source
RUN python -m venv /opt/ctloc && /opt/ctloc/bin/pip install --no-cache-dir /source

FROM python:3.14-slim
COPY --from=build /opt/ctloc /opt/ctloc
RUN useradd --uid 10001 --create-home ctloc && install -d -o ctloc -g ctloc -m 700 /var/lib/ctloc
USER ctloc
# The home holds the patient key, unless CTLOC_PATIENT_KEY is set, and the images that were received.
ENV PATH=/opt/ctloc/bin:$PATH CTLOC_HOME=/var/lib/ctloc OMP_NUM_THREADS=1
VOLUME /var/lib/ctloc
ENTRYPOINT ["ctloc"]
CMD ["worker"]
