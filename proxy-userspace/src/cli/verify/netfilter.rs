//! Compares table `inet sluice`, and Sluice's rules in iptables, with what an agent would write.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    linux::nftables::{Chain, Changes, Contents, Table},
    model::route::RouteChange,
    nat::{self, Layout, TABLE, iptables},
    services::facts::Difference,
};

pub fn differences(
    routes: &[RouteChange],
    mut node: nat::Node,
    rules: &iptables::Wanted,
) -> Result<Vec<Difference>> {
    // The table does the work of any rule that is missing, which is a difference of its own.
    node.in_iptables = iptables::in_place(rules)?;
    let mut layout = Layout::default();
    layout.replace(routes, node);
    let mut differences = match nat::read(&mut Table::open(TABLE)?)? {
        Some(found) => in_table(&found, &layout.whole()),
        None => vec![difference(format!("table inet {TABLE}"), [present(), None])],
    };
    let in_iptables = iptables::differences(rules)?.into_iter();
    differences.extend(in_iptables.map(|words| {
        difference(
            "iptables".to_owned(),
            [Some("Sluice's rules".to_owned()), Some(words)],
        )
    }));
    Ok(differences)
}

fn in_table(found: &Contents, wanted: &Contents) -> Vec<Difference> {
    let (changes, mut differences) = (Changes::between(found, wanted), Vec::new());
    let mut add = |entry: String, [expected, found]: [Option<String>; 2]| {
        // The words do not show every detail.
        let found = found.map(|it| match &expected {
            Some(same) if *same == it => format!("{it}, but different"),
            _ => it,
        });
        differences.push(difference(format!("nftables {entry}"), [expected, found]));
    };
    for name in &changes.new_counters {
        add(format!("counter {name}"), [present(), None]);
    }
    for set in &changes.sets {
        add(
            format!("set {}", set.name),
            [set.wanted, set.found].map(|it| it.and(present())),
        );
    }
    for chain in &changes.chains {
        let words = |it: &Chain| format!("rules: {}", it.rules.len());
        add(
            format!("chain {}", chain.name),
            [chain.wanted, chain.found].map(|it| it.map(words)),
        );
    }
    for elements in &changes.elements {
        let name = elements.set;
        let set = wanted.sets.get(name).or_else(|| found.sets.get(name));
        let set = set.copied().unwrap_or_default();
        let mut by_key = BTreeMap::<_, [Option<String>; 2]>::new();
        for (side, some) in [&elements.new, &elements.gone].into_iter().enumerate() {
            for (key, value) in some.iter() {
                by_key.entry(key).or_default()[side] = Some(set.show_value(value));
            }
        }
        for (key, values) in by_key {
            add(
                format!("element {name} {{ {} }}", set.show_key(key)),
                values,
            );
        }
    }
    differences
}

#[expect(clippy::unnecessary_wraps, reason = "it is one side of a difference")]
fn present() -> Option<String> {
    Some("present".to_owned())
}

fn difference(entry: String, [expected, found]: [Option<String>; 2]) -> Difference {
    Difference {
        service: None,
        entry,
        expected,
        found,
    }
}
