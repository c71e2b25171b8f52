"""The queue, and what lets indexing tell new from changed and unchanged."""

from pathlib import Path

from alembic import op

revision = "0004"
down_revision = "0003"

_TABLES = """
    CREATE TABLE job_inputs (
        job_id bigint PRIMARY KEY REFERENCES procrastinate_jobs ON DELETE CASCADE,
        digest text NOT NULL,
        inputs json NOT NULL
    );
    CREATE INDEX job_inputs_digest_idx ON job_inputs (digest);

    CREATE TABLE job_reports (
        job_id bigint PRIMARY KEY REFERENCES procrastinate_jobs ON DELETE CASCADE,
        queued_at timestamptz NOT NULL DEFAULT now(),
        started_at timestamptz,
        alive_at timestamptz,
        ended_at timestamptz,
        reason text,
        message text,
        outcomes jsonb NOT NULL DEFAULT '[]',
        volume_ids bigint[] NOT NULL DEFAULT '{}'
    );
    CREATE INDEX job_reports_ended_at_idx ON job_reports (ended_at);

    CREATE TABLE followed (name text PRIMARY KEY, mark text NOT NULL);

    CREATE TABLE copies (
        volume_id bigint REFERENCES volumes ON DELETE CASCADE,
        anchor text,
        stamp text NOT NULL,
        is_source boolean NOT NULL,
        PRIMARY KEY (volume_id, anchor)
    );
    CREATE INDEX copies_anchor_idx ON copies (anchor);

    CREATE TABLE turns (
        volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
        quarter_turns integer NOT NULL
    );
"""

_VIEWS = """
    CREATE VIEW job_log AS
    SELECT job.id AS job, job.task_name::text AS kind,
           CASE job.status WHEN 'todo' THEN 'waiting' WHEN 'doing' THEN 'running'
                           WHEN 'succeeded' THEN 'done' ELSE 'failed' END AS state,
           job.attempts, report.queued_at,
           CASE job.status WHEN 'todo' THEN coalesce(job.scheduled_at, report.queued_at) END AS due_at,
           report.started_at, report.ended_at, report.reason, report.message,
           report.volume_ids AS volumes, report.outcomes
    FROM procrastinate_jobs job JOIN job_reports report ON report.job_id = job.id;

    CREATE VIEW queue_summary AS
    SELECT kind,
           count(*) FILTER (WHERE state = 'waiting') AS waiting,
           count(*) FILTER (WHERE state = 'running') AS running,
           count(*) FILTER (WHERE state = 'failed') AS failed,
           count(*) FILTER (WHERE state = 'done') AS done,
           count(*) FILTER (WHERE state = 'done' AND ended_at > now() - interval '1 hour') AS done_last_hour,
           count(*) FILTER (WHERE state = 'failed' AND ended_at > now() - interval '1 hour')
               AS failed_last_hour,
           round(extract(epoch FROM now() - min(due_at) FILTER (WHERE due_at <= now())))::bigint
               AS longest_wait_s
    FROM job_log GROUP BY kind;

    SELECT publish_view('job_log'), publish_view('queue_summary');
"""


def upgrade() -> None:
    # The driver's own connection takes several statements at once, and leaves % and : alone.
    connection = op.get_bind().connection.driver_connection
    for script in (Path(__file__).with_name("0004_procrastinate.sql").read_text("utf-8"), _TABLES, _VIEWS):
        connection.execute(script)
