function show(finding) {
  const section = document.getElementById(finding.section);
  section.scrollIntoView();
  section.focus({ preventScroll: true });
  return SHOW[finding.section]?.(finding);
}

async function start() {
  document.querySelectorAll("#findings button").forEach((button, at) => (button.onclick = () => show(DATA.findings[at])));
  if (TABLES.experts) {
    startRoute();
    startLoad();
    if (TABLES.differences.length) startDifferences();
  }
  if (TABLES.heads) {
    startHeat();
    startSimilarity();
    await startMaps();
  }
  document.body.dataset.ready = "";
}

start();
