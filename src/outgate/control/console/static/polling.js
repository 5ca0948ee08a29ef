// Polls with one call at a time, so that a slow gateway is asked less often and no calls pile up.

/** `ask` is awaited, and its answer shown unless a newer call overtook it. Polling pauses while the tab is hidden. */
export function poll({ ask, show, fail, every, whenHidden = false }) {
  let timer, round = 0, stopped = false;

  async function refresh() {
    clearTimeout(timer);
    const mine = ++round;
    const current = () => mine === round && !stopped;
    if (stopped) return;
    if (whenHidden || !document.hidden) {
      try {
        const answer = await ask();
        if (current()) show(answer);
      } catch (error) {
        if (current()) fail(error);
      }
    }
    if (current()) timer = setTimeout(refresh, every);
  }

  timer = setTimeout(refresh);
  return { refresh, stop: () => (stopped = true) };
}
