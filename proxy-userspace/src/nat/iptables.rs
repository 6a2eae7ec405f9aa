//! Keeps the few rules that must stand in iptables' own tables, in the node's back end.
//!
//! An accept in one nftables table does not stop another from dropping or translating a packet. So
//! where kube-proxy's rules shielded a Service's flows from the rules after them, Sluice needs a
//! rule in the same chain. A table or a built-in chain that is not there has nothing to shield
//! from.

mod plan;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use proxy_common::net::Family;

use self::{
    plan::{Place, Plan},
    survey::{Found, Reading},
};
use crate::linux::firewall::{Chain, Removal, Table};

/// Another program may change a table between Sluice's reading and its writing.
const ATTEMPTS: usize = 3;

/// A mark of 0 would match every packet, so it gets no rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// Set on packets that table `inet sluice` is about to translate.
    pub service_mark: u32,
    /// `None` in mode nftables, where kube-proxy has no such rules.
    pub filter: Option<Filter>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub masquerade_mark: u32,
    pub drops_invalid: bool,
    pub health_check_ports: BTreeSet<u16>,
}

/// A NAT hook at which table `inet sluice` shares its work with a rule in iptables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Prerouting,
    Output,
    Postrouting,
}

/// The steps whose rules are in iptables, by family. Elsewhere the table works alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InPlace(u8);

impl InPlace {
    fn bit(family: Family, step: Step) -> u8 {
        1 << (2 * step as u8 + u8::from(family == Family::V6))
    }

    pub fn has(self, family: Family, step: Step) -> bool {
        self.0 & Self::bit(family, step) != 0
    }

    pub fn covers(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    fn add(&mut self, found: &Found, plan: &Plan) {
        if let Some(family) = found.table.family().filter(|_| found.is_chosen) {
            for &step in &plan.steps {
                self.0 |= Self::bit(family, step);
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// The names of the tables that had to change.
    pub changed: Vec<String>,
    /// One table's failure holds no other up.
    pub failures: Vec<String>,
    pub in_place: InPlace,
    /// Names the built-in chains that are there to have a rule.
    pub homes: BTreeSet<String>,
}

/// Makes the rules so. Those in the wrong back end stay while the table `relies_on` them.
pub fn ensure(wanted: &Wanted, relies_on: InPlace) -> Outcome {
    keep(wanted, relies_on, Reading::Quick)
}

/// Which rules are there now; changes nothing. It is the value for [`super::Node::in_iptables`].
pub fn in_place(wanted: &Wanted) -> Result<InPlace> {
    let mut in_place = InPlace::default();
    for found in survey::tables(Reading::Thorough)? {
        if let Ok(chains) = &found.chains {
            in_place.add(&found, &Plan::new(&places(&found, wanted), chains));
        }
    }
    Ok(in_place)
}

/// What `ensure` would change, in words, one line each; changes nothing. For `sluice verify`.
pub fn differences(wanted: &Wanted) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for found in survey::tables(Reading::Thorough)? {
        let (places, table) = (places(&found, wanted), found.table);
        let plan = Plan::new(&places, &found.chains.with_context(|| table.to_string())?);
        lines.extend(plan.words.iter().map(|words| format!("{table}: {words}")));
    }
    Ok(lines)
}

pub fn remove() -> Result<()> {
    let failures = keep(&Wanted::default(), InPlace::default(), Reading::Thorough).failures;
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn places(found: &Found, wanted: &Wanted) -> Vec<Place> {
    let nothing = Wanted::default();
    let wanted = if found.is_chosen { wanted } else { &nothing };
    plan::places(found.table.name(), wanted)
}

fn keep(wanted: &Wanted, relies_on: InPlace, reading: Reading) -> Outcome {
    let mut outcome = Outcome::default();
    let tables = survey::tables(reading).unwrap_or_else(|error| {
        outcome.failures.push(format!("{error:#}"));
        Vec::new()
    });
    for found in tables {
        if !found.is_chosen && !outcome.in_place.covers(relies_on) {
            break;
        }
        let (table, places) = (&*found.table, places(&found, wanted));
        let mut plan = match &found.chains {
            Ok(chains) => Plan::new(&places, chains),
            Err(error) => {
                outcome.failures.push(format!("{table}: {error:#}"));
                continue;
            }
        };
        let homes = plan.homes.iter().map(|chain| format!("{table} {chain}"));
        outcome.homes.extend(homes);
        if !plan.words.is_empty() {
            match with_retries(|| repair(table, &places)) {
                Ok(left) => {
                    outcome.changed.push(table.to_string());
                    plan = left;
                }
                Err(error) => outcome.failures.push(format!("{table}: {error:#}")),
            }
        }
        outcome.in_place.add(&found, &plan);
    }
    outcome
}

fn with_retries<T>(work: impl Fn() -> Result<T>) -> Result<T> {
    (1..ATTEMPTS).fold(work(), |outcome, _| outcome.or_else(|_| work()))
}

/// Returns the plan for the table as it is afterwards.
fn repair(table: &dyn Table, places: &[Place]) -> Result<Plan> {
    let look = || anyhow::Ok(Plan::new(places, &survey::read(table, Reading::Thorough)?));
    let names = plan::chains(places);
    table.edit(&names, &|chains| Plan::new(places, chains).edit)?;
    let plan = look()?;
    if plan.unwanted.is_empty() {
        return Ok(plan);
    }
    table.remove(&|_| true, &|chains| with_jumps(&plan.unwanted, chains))?;
    look()
}

/// A chain can only go with every rule that leads to it, whoever wrote that.
fn with_jumps(unwanted: &[&str], chains: &[Chain]) -> Removal {
    let mut removal = Removal::default();
    for chain in chains {
        if unwanted.contains(&chain.name.as_str()) {
            removal.chains.push(chain.name.clone());
            continue;
        }
        for rule in &chain.rules {
            if rule
                .jumps_to
                .as_deref()
                .is_some_and(|to| unwanted.contains(&to))
            {
                removal.rules.push((chain.name.clone(), rule.id));
            }
        }
    }
    removal
}
