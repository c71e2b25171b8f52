-- The job queue, without the jobs' inputs, which contain paths.

CREATE OR REPLACE VIEW job_log AS
SELECT job.id AS job, job.task_name::text AS kind,
       CASE job.status WHEN 'todo' THEN 'waiting' WHEN 'doing' THEN 'running'
                       WHEN 'succeeded' THEN 'done' ELSE 'failed' END AS state,
       job.attempts, report.queued_at,
       CASE job.status WHEN 'todo' THEN coalesce(job.scheduled_at, report.queued_at) END AS due_at,
       report.started_at, report.ended_at, report.reason, report.message,
       report.volume_ids AS volumes, report.outcomes
FROM procrastinate_jobs job JOIN job_reports report ON report.job_id = job.id;

CREATE OR REPLACE VIEW queue_summary AS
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

-- The deliveries of the worker's routes. One whose job was cleared before it succeeded is cancelled.

CREATE OR REPLACE VIEW delivery_log AS
SELECT delivery.id AS delivery, delivery.route, delivery.kind, delivery.volume_id AS volume,
       delivery.series_uid, coalesce(delivery.outcome, job.state, 'cancelled') AS state,
       delivery.resend, delivery.slice_count, delivery.queued_at, job.due_at, delivery.sent_at,
       delivery.attempts, delivery.job_id AS job,
       CASE WHEN delivery.outcome IS NULL THEN job.reason ELSE delivery.reason END AS reason,
       CASE WHEN delivery.outcome IS NULL THEN job.message ELSE delivery.message END AS message
FROM deliveries delivery LEFT JOIN job_log job ON job.job = delivery.job_id;

SELECT publish_view('delivery_log');
