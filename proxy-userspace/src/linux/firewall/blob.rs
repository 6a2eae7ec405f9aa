//! A legacy iptables table as the kernel gives it (`ip_tables.h`): one run of entries, whose jumps
//! are offsets. A built-in chain starts where its hook says, and any other after an `ERROR` entry
//! that names it. Each ends with its policy, and the table with one more `ERROR` entry.

mod edit;
mod forwarding;

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use bytemuck::{Pod, Zeroable};
use proxy_common::net::Family;

use super::{BUILT_IN, Chain, Rule, Verdict, matches, prefix, text};

/// A match or a target starts with its size, name and revision.
const EXTENSION_HEADER: usize = 32;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const MALFORMED: &str = "the kernel's table has an unknown form";

/// For each built-in chain, the offsets of its first entry and of its policy.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Hooks {
    first: [u32; 5],
    last: [u32; 5],
}

/// Where an entry has its fields.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    family: Family,
    address_length: usize,
    protocol: usize,
    inversions: usize,
    /// The target's offset, and after it the next entry's.
    offsets: usize,
    matches: usize,
}

impl Layout {
    pub fn of(family: Family) -> Self {
        let (address_length, protocol, inversions, offsets, matches) = match family {
            Family::V4 => (4, 80, 83, 88, 112),
            Family::V6 => (16, 128, 132, 140, 168),
        };
        Self {
            family,
            address_length,
            protocol,
            inversions,
            offsets,
            matches,
        }
    }
}

#[derive(Debug)]
pub struct Blob {
    pub layout: Layout,
    pub valid_hooks: u32,
    pub hooks: Hooks,
    pub bytes: Vec<u8>,
}

struct Entry<'a> {
    offset: u32,
    bytes: &'a [u8],
    target_at: usize,
    /// Empty for the entry that ends the table.
    chain: &'a str,
    is_heading: bool,
    /// Of the standard target: negative, or the offset to go on at.
    verdict: Option<i32>,
}

impl Blob {
    pub fn chains(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Chain>> {
        let entries = self.entries().context(MALFORMED)?;
        let starts = chain_starts(&entries);
        let rule = |entry: &Entry<'_>| Rule {
            id: entry.offset.into(),
            jumps_to: entry
                .verdict
                .and_then(|verdict| Some((*starts.get(&verdict)?).to_owned())),
            destination: self.destination(entry),
            verdict: match entry.verdict {
                Some(ACCEPT) => Some(Verdict::Accept),
                Some(DROP) => Some(Verdict::Drop),
                _ => None,
            },
            action: (entry.bytes.get(entry.target_at..).and_then(extension))
                .and_then(|(name, info)| matches::action(name, info)),
            ..self.matches(entry)
        };
        let chain = |entries: &[Entry<'_>]| {
            let (policy, rules) = entries.split_last()?;
            let is_wanted = wanted(policy.chain);
            let rules = rules.iter().filter(|entry| is_wanted && !entry.is_heading);
            (!policy.chain.is_empty()).then(|| Chain {
                name: policy.chain.to_owned(),
                rules: rules.map(rule).collect(),
            })
        };
        let by_chain = entries.chunk_by(|a, b| a.chain == b.chain);
        Ok(by_chain.filter_map(chain).collect())
    }

    fn hooks_in_use(&self) -> impl Iterator<Item = usize> {
        (0..BUILT_IN.len()).filter(|hook| self.valid_hooks & 1 << hook != 0)
    }

    fn entries(&self) -> Option<Vec<Entry<'_>>> {
        let (mut entries, mut rest, mut chain) = (Vec::new(), &self.bytes[..], "");
        while !rest.is_empty() {
            let offset = (self.bytes.len() - rest.len()).try_into().ok()?;
            let target_at = length_at(rest, self.layout.offsets)?;
            let bytes;
            (bytes, rest) = rest.split_at_checked(length_at(rest, self.layout.offsets + 2)?)?;
            let (target, data) = extension(bytes.get(target_at..)?)?;
            let is_heading = target == "ERROR";
            if is_heading {
                chain = if rest.is_empty() { "" } else { text(data)? };
            }
            let starts_here = |&hook: &usize| self.hooks.first[hook] == offset;
            if let Some(hook) = self.hooks_in_use().find(starts_here) {
                chain = BUILT_IN[hook];
            }
            let verdict = data.first_chunk().filter(|_| target.is_empty());
            entries.push(Entry {
                offset,
                bytes,
                target_at,
                chain,
                is_heading,
                verdict: verdict.copied().map(i32::from_ne_bytes),
            });
        }
        Some(entries)
    }

    fn destination(&self, entry: &Entry<'_>) -> Option<ipnet::IpNet> {
        const INVERTED: u8 = 0x10;
        let length = self.layout.address_length;
        // The source and the destination, then their masks.
        let field = |index| entry.bytes.chunks_exact(length).nth(index);
        let is_plain = entry.bytes.get(self.layout.inversions)? & INVERTED == 0;
        prefix(length, field(1)?, field(3)?).filter(|_| is_plain)
    }

    fn matches(&self, entry: &Entry<'_>) -> Rule {
        let mut rule = Rule::default();
        let all = entry.bytes.get(self.layout.matches..entry.target_at);
        let mut rest = all.unwrap_or_default();
        while let Some((name, info)) = extension(rest) {
            matches::read(name, info, &mut rule);
            rest = &rest[EXTENSION_HEADER + info.len()..];
        }
        rule
    }
}

/// The names of the chains that a rule can jump to, by the verdict that does so.
fn chain_starts<'a>(entries: &[Entry<'a>]) -> HashMap<i32, &'a str> {
    let pairs = entries.iter().zip(entries.iter().skip(1));
    pairs
        .filter(|(heading, _)| heading.is_heading)
        .map(|(heading, first)| (first.offset.cast_signed(), heading.chain))
        .collect()
}

fn length_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

/// The name and the data of the match or target that `bytes` start with.
fn extension(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let data = bytes.get(EXTENSION_HEADER..length_at(bytes, 0)?)?;
    Some((text(bytes.get(2..EXTENSION_HEADER - 1)?)?, data))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::linux::firewall::{Edit, Removal};

    const STANDARD: usize = 152;
    const HEADING: usize = 176;

    fn entry(target: &str, data: &[u8], size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        let length = |length: usize| u16::try_from(length).unwrap().to_ne_bytes();
        put(88, &length(112));
        put(90, &length(size));
        put(112, &length(size - 112));
        put(114, target.as_bytes());
        put(144, data);
        bytes
    }

    /// FORWARD, and chains named by their numbers. Each rule jumps to the chain that it gives.
    fn table(chains: &[Vec<usize>]) -> Blob {
        let start = |chain: usize| -> i32 {
            let sizes = chains[..chain].iter();
            let before = sizes.map(|rules| (rules.len() + 1) * STANDARD + HEADING);
            before.sum::<usize>().try_into().unwrap()
        };
        let (mut bytes, mut hooks) = (Vec::new(), Hooks::default());
        for (number, rules) in chains.iter().enumerate() {
            if number > 0 {
                bytes.extend(entry("ERROR", number.to_string().as_bytes(), HEADING));
            }
            for verdict in rules.iter().map(|&to| start(to)).chain([DROP]) {
                bytes.extend(entry("", &verdict.to_ne_bytes(), STANDARD));
            }
        }
        bytes.extend(entry("ERROR", b"ERROR", HEADING));
        hooks.last[2] = (chains[0].len() * STANDARD).try_into().unwrap();
        Blob {
            layout: Layout::of(Family::V4),
            valid_hooks: 1 << 2,
            hooks,
            bytes,
        }
    }

    fn jumps(chains: &[Chain], but: &str) -> Vec<(String, Vec<String>)> {
        let of_chain = |chain: &Chain| {
            let targets = chain
                .rules
                .iter()
                .map(|rule| rule.jumps_to.clone().unwrap());
            (chain.name.clone(), targets.filter(|to| to != but).collect())
        };
        let kept = chains.iter().filter(|chain| chain.name != but);
        kept.map(of_chain).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_left_jumps_where_it_did(chains in vec(vec(1..5_usize, 0..4), 5), doomed in 1..5_u8) {
            let (blob, doomed) = (table(&chains), doomed.to_string());
            let before = blob.chains(&|_| true).unwrap();
            let rules = before.iter().flat_map(|chain| &chain.rules);
            let removal = Removal {
                rules: rules
                    .filter(|rule| rule.jumps_to.as_ref() == Some(&doomed))
                    .map(|rule| (String::new(), rule.id))
                    .collect(),
                chains: vec![doomed.clone()],
            };
            let left = blob.edited(&Edit { removal, ..Edit::default() }).unwrap().0;
            let after = left.chains(&|_| true).unwrap();
            prop_assert_eq!(jumps(&after, ""), jumps(&before, &doomed));
            let policy = left.entries().unwrap()[after[0].rules.len()].verdict;
            prop_assert_eq!(policy, Some(DROP));
            prop_assert_eq!(left.hooks.last[2] as usize, after[0].rules.len() * STANDARD);
        }

        #[test]
        fn a_damaged_table_is_read_or_refused(at in 0..960_usize, byte: u8) {
            let mut blob = table(&[vec![1], vec![1]]);
            blob.bytes[at] = byte;
            let is_read = blob.chains(&|_| true).is_ok();
            prop_assert!(is_read || blob.edited(&Edit::default()).is_err());
        }
    }
}
