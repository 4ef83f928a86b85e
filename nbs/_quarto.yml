project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default
    css: styles.css
    toc: true
    code-overflow: wrap
    html-math-method: mathml
    grid: {body-width: 950px}
    tbl-colwidths: false
    filters: [signatures, source_links.lua]  # nbdev copies signatures.py without its suffix

website:
  title: doctorai
  search: true
  page-footer: Research software, not a medical device.
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - text: Start here
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/spreadsheet.ipynb
          - tutorials/own_csv.ipynb
          - tutorials/mimic.ipynb
          - tutorials/doctor_ai.ipynb
          - tutorials/onset.ipynb
          - tutorials/icu_notes.ipynb
          - tutorials/hourly.ipynb
          - tutorials/trees_and_shap.ipynb
          - tutorials/trust.ipynb
          - tutorials/transfer.ipynb
          - tutorials/fastai.ipynb
          - tutorials/own_model.ipynb
          - tutorials/switching.ipynb
      - section: Manual
        contents:
          - manual/commands.ipynb
          - manual/data.ipynb
          - manual/reading.ipynb
          - manual/sources.ipynb
          - manual/table.ipynb
          - manual/tasks.ipynb
          - manual/models.ipynb
          - manual/notes.ipynb
          - manual/evaluation.ipynb
          - manual/explanations.ipynb
          - manual/scaling.ipynb
          - manual/formats.ipynb
          - manual/benchmarks.ipynb
      - section: API
        contents:
          - api.ipynb
          - section: sources
            contents:
              - auto: sources/*.ipynb
              - {section: cells, contents: sources/cells/*}
              - {section: FHIR, contents: sources/fhir/*}
              - {section: files, contents: sources/files/*}
              - {section: formats, contents: sources/formats/*}
              - {section: eICU, contents: sources/formats/eicu/*}
              - {section: synthetic, contents: sources/synthetic/*}
          - {section: targets, contents: targets/*}
          - section: data
            contents:
              - auto: data/*.ipynb
              - {section: batches, contents: data/batches/*}
              - {section: entities, contents: data/entities/*}
              - {section: events, contents: data/events/*}
              - {section: onset, contents: data/onset/*}
              - {section: questions, contents: data/questions/*}
              - {section: table, contents: data/table/*}
          - {section: models, contents: models/*}
          - section: evaluation
            contents:
              - auto: evaluation/*.ipynb
              - {section: calibration, contents: evaluation/calibration/*}
              - {section: drift, contents: evaluation/drift/*}
              - {section: metrics, contents: evaluation/metrics/*}
              - {section: over time, contents: evaluation/over_time/*}
              - {section: survival, contents: evaluation/survival/*}
          - section: training
            contents:
              - auto: training/*.ipynb
              - {section: hazards, contents: training/hazards/*}
              - {section: linear, contents: training/linear/*}
              - {section: neural, contents: training/neural/*}
              - {section: trees, contents: training/trees/*}
          - {section: explain, contents: explain/*}
          - {section: report, contents: report/*}
          - {section: workflows, contents: workflows/*}
          - {section: paper, contents: paper/*}
          - cli.ipynb
          - cores.ipynb
          - errors.ipynb
          - files.ipynb
          - style.ipynb
