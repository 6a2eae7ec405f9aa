//! What the rules of a legacy table depend on.

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use proxy_common::net::Family;

use super::{ACCEPT, Blob, DROP, EXTENSION_HEADER, Entry, MALFORMED, chain_starts, extension};
use crate::linux::firewall::{
    BUILT_IN,
    forwarding::{ALL, Base, Extension, Rule, Table, Term, Verdict, steady},
};

const RETURN: i32 = -5;

type Explain<'a> = &'a mut dyn FnMut(Extension<'_>) -> Result<Vec<Term>>;

impl Blob {
    /// Clears what changes with each packet, so that equal rules have equal bytes.
    pub fn clear_counters(&mut self) -> Result<()> {
        let entries = self.entries().context(MALFORMED)?;
        let starts: Vec<_> = entries.iter().map(|it| it.offset as usize).collect();
        for start in starts {
            let counters = start + self.layout.offsets + 4..start + self.layout.matches;
            self.bytes.get_mut(counters).context(MALFORMED)?.fill(0);
        }
        Ok(())
    }

    pub fn forwarding(&self, name: &str, explain: Explain<'_>) -> Result<Table> {
        let entries = self.entries().context(MALFORMED)?;
        let starts = chain_starts(&entries);
        let mut table = Table {
            numbering: "rule",
            ..Table::default()
        };
        for entries in entries.chunk_by(|a, b| a.chain == b.chain) {
            let (policy, entries) = entries.split_last().context(MALFORMED)?;
            let mut rules = Vec::new();
            for (number, entry) in (1..).zip(entries.iter().filter(|it| !it.is_heading)) {
                let terms = self.terms(entry, &starts, explain)?;
                rules.push(Rule { number, terms });
            }
            table.chains.insert(policy.chain.to_owned(), rules);
            if [BUILT_IN[0], BUILT_IN[2], BUILT_IN[4]].contains(&policy.chain) {
                table.bases.push(Base {
                    chain: policy.chain.to_owned(),
                    is_nat: name == "nat",
                    is_tracked: name != "raw",
                    drops: policy.verdict == Some(DROP),
                });
            }
        }
        Ok(table)
    }

    fn terms(
        &self,
        entry: &Entry<'_>,
        starts: &HashMap<i32, &str>,
        explain: Explain<'_>,
    ) -> Result<Vec<Term>> {
        let (mut terms, is_goto) = self.heading(entry).context(MALFORMED)?;
        let mut at = self.layout.matches;
        while at <= entry.target_at {
            let bytes = entry.bytes.get(at..).context(MALFORMED)?;
            let (name, info) = extension(bytes).context(MALFORMED)?;
            if !name.is_empty() {
                terms.extend(explain(Extension {
                    is_target: at == entry.target_at,
                    name,
                    revision: bytes[EXTENSION_HEADER - 1],
                    info,
                })?);
            }
            at += EXTENSION_HEADER + info.len();
        }
        let next = entry.offset as usize + entry.bytes.len();
        let verdict = entry.verdict.filter(|&to| usize::try_from(to) != Ok(next));
        terms.extend(
            verdict.map(|verdict| match (verdict, starts.get(&verdict)) {
                (ACCEPT, _) => Term::Verdict(Verdict::Accept),
                (DROP, _) => Term::Verdict(Verdict::Drop),
                (RETURN, _) => Term::Verdict(Verdict::Return),
                (_, Some(&chain)) if is_goto => Term::Verdict(Verdict::Goto(chain.to_owned())),
                (_, Some(&chain)) => Term::Verdict(Verdict::Jump(chain.to_owned())),
                (_, None) => Term::Other("an unusual verdict".to_owned()),
            }),
        );
        Ok(terms)
    }

    /// The matches that every entry has room for, and whether its jump is a goto.
    fn heading(&self, entry: &Entry<'_>) -> Option<(Vec<Term>, bool)> {
        const NOT_PROTOCOL: u8 = 0x40;
        // The other flag asks for fragments, or for a traffic class.
        let (goto, other) = match self.layout.family {
            Family::V4 => (2, 1),
            Family::V6 => (4, 2),
        };
        let (addresses_and_devices, rest) = entry.bytes.split_at_checked(self.layout.protocol)?;
        let protocol = u16::from_ne_bytes(*rest.first_chunk()?);
        let &[flags, inversions] = entry
            .bytes
            .get(self.layout.inversions - 1..)?
            .first_chunk()?;
        let mut terms = Vec::new();
        if inversions & NOT_PROTOCOL == 0 && ![0, 6, 17].contains(&protocol) {
            terms.push(Term::Never);
        }
        if protocol != 0 || inversions != 0 || addresses_and_devices.iter().any(|&it| it != 0) {
            terms.push(steady((addresses_and_devices, protocol, inversions)));
        }
        if flags & other != 0 {
            terms.push(Term::Varies(
                ALL,
                "more of a packet than its addresses and ports",
            ));
        }
        Some((terms, flags & goto != 0))
    }
}
