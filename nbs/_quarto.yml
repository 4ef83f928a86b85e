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
    filters: [source_links.lua]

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
          - tutorials/own_csv.ipynb
          - tutorials/mimic.ipynb
          - tutorials/doctor_ai.ipynb
          - tutorials/icu_notes.ipynb
          - tutorials/trees_and_shap.ipynb
          - tutorials/trust.ipynb
          - tutorials/transfer.ipynb
          - tutorials/own_model.ipynb
          - tutorials/switching.ipynb
      - section: Manual
        contents:
          - manual/commands.ipynb
          - manual/data.ipynb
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
          - {section: sources, contents: sources/*}
          - {section: targets, contents: targets/*}
          - {section: data, contents: data/*}
          - {section: models, contents: models/*}
          - {section: evaluation, contents: evaluation/*}
          - {section: training, contents: training/*}
          - {section: explain, contents: explain/*}
          - {section: report, contents: report/*}
          - {section: workflows, contents: workflows/*}
          - cli.ipynb
          - errors.ipynb
          - files.ipynb
          - style.ipynb
