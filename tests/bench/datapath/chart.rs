//! A bar for each ratio to kube-proxy, with its quartiles.

use crate::{
    race::{DEFAULT, DEFAULT_XDP, KUBE_PROXY},
    report::Verdict,
    rounds::Spread,
};

const LABELS: f64 = 400.0;
/// Pixels for a ratio of 1.
const UNIT: f64 = 200.0;
const ROW: f64 = 20.0;
const TOP: f64 = 40.0;

pub fn draw(verdicts: &[Verdict]) -> String {
    let (mut rows, mut y, mut right) = (Vec::new(), TOP, LABELS + UNIT);
    for verdict in verdicts.iter().filter(|it| it.target.rivals == KUBE_PROXY) {
        let Spread { low, median, high } = verdict.ratio;
        let [low, end, high] = [low, median, high].map(|ratio| LABELS + ratio * UNIT);
        let (race, lane) = (verdict.race, verdict.target.lane);
        let is_default = [DEFAULT, DEFAULT_XDP].contains(&lane);
        let colour = if is_default { "#1f6fb2" } else { "#a9c4dc" };
        rows.push(format!(
            r#"<g transform="translate(0 {y})">
<text x="{}" y="4" text-anchor="end">{race}: {lane}</text>
<path d="M{LABELS} 0H{end:.0}" stroke="{colour}" stroke-width="14"/>
<path d="M{low:.0} 0H{high:.0}" stroke="black"/>
<text x="{:.0}" y="4">{median:.2}</text></g>"#,
            LABELS - 8.0,
            high + 6.0,
        ));
        (y, right) = (y + ROW, right.max(high));
    }
    let (width, par) = (right + 50.0, LABELS + UNIT);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{y}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{}
<path d="M{par} 24V{y}" stroke="black" stroke-dasharray="3"/>
<text x="{par}" y="18" text-anchor="middle">the faster kube-proxy mode</text>
</svg>
"#,
        rows.join("\n"),
    )
}
