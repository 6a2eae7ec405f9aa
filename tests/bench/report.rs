//! The tables, in Markdown, so that they go into the docs as they are.

use comfy_table::{Table, presets::ASCII_MARKDOWN};

use crate::{
    contender::Target,
    rounds::{Results, Sample, Spread},
};

pub fn rates(results: &Results) -> Table {
    let mut table = table(&[
        "Contender",
        "Million per second",
        "Quartiles",
        "ns each",
        "Lost",
    ]);
    for (contender, samples) in results {
        let Spread { low, median, high } = Spread::of_rates(samples);
        let total =
            |count: fn(&Sample) -> u32| samples.iter().map(count).map(f64::from).sum::<f64>();
        let lost = 1.0 - total(|sample| sample.completed) / total(|sample| sample.offered);
        table.add_row([
            contender.to_string(),
            format!("{:.3}", median / 1e6),
            format!("{:.3} to {:.3}", low / 1e6, high / 1e6),
            format!("{:.0}", 1e9 / median),
            format!("{:.2}%", lost * 100.0),
        ]);
    }
    table
}

/// The targets whose contenders all ran, if there are any.
pub fn targets(results: &Results, targets: &[Target]) -> Option<Table> {
    let mut table = table(&[
        "Contender",
        "Against",
        "Ratio",
        "Quartiles",
        "Target",
        "Result",
    ]);
    table.add_rows(targets.iter().filter_map(|target| judge(results, target)));
    (!table.is_empty()).then_some(table)
}

fn judge(results: &Results, target: &Target) -> Option<[String; 6]> {
    let rivals = target
        .rivals
        .iter()
        .map(|rival| results.get_key_value(rival));
    let speed = |samples| Spread::of_rates(samples).median;
    let rivals = rivals.collect::<Option<Vec<_>>>()?.into_iter();
    let (rival, theirs) = rivals.max_by(|(_, a), (_, b)| speed(a).total_cmp(&speed(b)))?;
    let Spread { low, median, high } = Spread::of_ratios(results.get(&target.contender)?, theirs);
    Some([
        target.contender.to_string(),
        rival.to_string(),
        format!("{median:.3}"),
        format!("{low:.2} to {high:.2}"),
        format!("{:.2}", target.ratio),
        if median >= target.ratio {
            "met"
        } else {
            "MISSED"
        }
        .to_owned(),
    ])
}

fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header);
    table
}
