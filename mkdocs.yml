site_name: ctloc
site_description: Say where in the body a CT slice lies, and search an archive by anatomy.
site_dir: build/manual
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the internet
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - start.md
      - find.md
      - cohort.md
      - fetch.md
      - l3.md
      - review.md
      - organs.md
      - phases.md
      - align.md
      - priors.md
      - audit.md
      - viewer.md
      - python.md
      - pipelines.md
      - pacs.md
      - ingestion.md
      - routes.md
      - annotations.md
      - contours.md
      - evaluation.md
      - models.md
      - database.md
      - privacy.md
  - Reference:
      - glossary.md
      - conventions.md
      - cli.md
      - api.md
      - http.md
      - scale.md
      - scans.md
      - reasons.md
      - analytics.md
      - schema.md
      - performance.md
  - Explanation:
      - method.md
      - model-card.md
      - accuracy.md
      - architecture.md
