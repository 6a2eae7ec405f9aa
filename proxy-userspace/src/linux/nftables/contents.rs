//! The contents of a table or of a part of it, and the difference between two versions of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write as _,
    net::IpAddr,
};

use proxy_common::net::{Family, Protocol};

use super::{
    Rule, Value,
    elements::{Elements, Selection},
};

/// `nft`'s own types. The kernel only keeps their numbers for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datatype {
    /// What `numgen` gives.
    Integer = 4,
    Ipv4 = 7,
    Ipv6 = 8,
    Protocol = 12,
    Port = 13,
    Priority = 23,
}

impl Datatype {
    const ALL: [Self; 6] = [
        Self::Integer,
        Self::Ipv4,
        Self::Ipv6,
        Self::Protocol,
        Self::Port,
        Self::Priority,
    ];
    const BITS: u32 = 6;

    pub fn address(family: Family) -> Self {
        match family {
            Family::V4 => Self::Ipv4,
            Family::V6 => Self::Ipv6,
        }
    }

    /// Each part of a concatenation fills whole registers.
    fn length(self) -> u32 {
        if self == Self::Ipv6 { 16 } else { 4 }
    }

    /// The number and the length of a concatenation.
    fn join(parts: &[Self]) -> (u32, u32) {
        let number = parts
            .iter()
            .fold(0, |number, &part| number << Self::BITS | part as u32);
        if parts == [Self::Protocol] {
            // Alone, it is no concatenation, and is not padded.
            return (number, 1);
        }
        (number, parts.iter().map(|part| part.length()).sum())
    }

    /// The parts of the concatenation with this number.
    pub(super) fn split(number: u32) -> impl Iterator<Item = Self> {
        let places = (0..u32::BITS / Self::BITS).rev();
        places
            .map(move |place| number >> (place * Self::BITS) & ((1 << Self::BITS) - 1))
            .filter_map(|code| Self::ALL.into_iter().find(|&it| it as u32 == code))
    }

    /// Writes a value of the concatenation with this number as `nft` would.
    pub fn show(number: u32, mut value: &[u8]) -> String {
        let mut text = String::new();
        for part in Self::split(number) {
            let Some(bytes) = value.split_off(..part.length() as usize) else {
                break;
            };
            let word = bytes.first_chunk().copied().unwrap_or([0; 4]);
            text += if text.is_empty() { "" } else { " . " };
            let _ = match part {
                Self::Ipv4 => write!(text, "{}", IpAddr::from(word)),
                Self::Ipv6 => write!(
                    text,
                    "{}",
                    IpAddr::from(bytes.try_into().unwrap_or([0_u8; 16]))
                ),
                Self::Protocol => write!(text, "{}", Protocol { number: word[0] }),
                Self::Port => write!(text, "{}", u16::from_be_bytes([word[0], word[1]])),
                Self::Integer => write!(text, "{}", u32::from_ne_bytes(word)),
                Self::Priority => write!(text, "{:#x}", u32::from_ne_bytes(word)),
            };
        }
        text
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Set {
    pub(super) flags: u32,
    /// Each is a type's number, and its length.
    pub(super) key: (u32, u32),
    pub(super) data: (u32, u32),
}

impl Set {
    const MAP: u32 = 0x8;
    const DYNAMIC: u32 = 0x30;
    pub(super) const VERDICT: u32 = 0xffff_ff00;

    pub fn of(key: &[Datatype]) -> Self {
        Self {
            key: Datatype::join(key),
            ..Self::default()
        }
    }

    pub fn map(key: &[Datatype], data: &[Datatype]) -> Self {
        Self {
            flags: Self::MAP,
            data: Datatype::join(data),
            ..Self::of(key)
        }
    }

    pub fn verdict_map(key: &[Datatype]) -> Self {
        Self {
            flags: Self::MAP,
            data: (Self::VERDICT, 0),
            ..Self::of(key)
        }
    }

    /// One that rules fill, with elements that expire. Those are no part of [`Contents`].
    pub fn dynamic(key: &[Datatype]) -> Self {
        Self {
            flags: Self::DYNAMIC,
            ..Self::of(key)
        }
    }

    pub(super) fn is_dynamic(&self) -> bool {
        self.flags & Self::DYNAMIC != 0
    }

    pub fn show_key(&self, key: &[u8]) -> String {
        Datatype::show(self.key.0, key)
    }

    pub fn show_value(&self, value: Value<'_>) -> String {
        match value {
            Value::None => "present".to_owned(),
            Value::Data(data) => Datatype::show(self.data.0, data),
            Value::Goto(chain) => format!("goto {chain}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Output = 3,
    Postrouting = 4,
}

/// Where a chain is attached. Its policy is to accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub(super) is_nat: bool,
    pub(super) hook: u32,
    pub(super) priority: i32,
    pub(super) accepts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub base: Option<BaseChain>,
    pub rules: Vec<Rule>,
}

impl Chain {
    pub fn of(rules: Vec<Rule>) -> Self {
        Self { base: None, rules }
    }

    /// It sees only the first packet of each flow.
    pub fn nat(hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        let base = BaseChain {
            is_nat: true,
            hook: hook as u32,
            priority,
            accepts: true,
        };
        Self {
            base: Some(base),
            rules,
        }
    }

    pub fn filter(hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        let base = BaseChain {
            is_nat: false,
            hook: hook as u32,
            priority,
            accepts: true,
        };
        Self {
            base: Some(base),
            rules,
        }
    }

    fn is_echoed_by(&self, found: &Self) -> bool {
        let mut pairs = self.rules.iter().zip(&found.rules);
        self.base == found.base
            && self.rules.len() == found.rules.len()
            && pairs.all(|(wanted, found)| wanted.is_echoed_by(found))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub counters: BTreeSet<String>,
    pub sets: BTreeMap<String, Set>,
    pub chains: BTreeMap<String, Chain>,
    /// By set. A part of a table may have elements without their set.
    pub elements: BTreeMap<String, Elements>,
}

impl Contents {
    pub fn add_element(&mut self, set: &str, key: &[u8], value: Value<'_>) {
        match self.elements.get_mut(set) {
            Some(elements) => elements.insert(key, value),
            None => (self.elements.entry(set.to_owned()).or_default()).insert(key, value),
        }
    }
}

/// One object, as it is and as it should be. It is missing on at most one side.
pub struct Change<'a, V> {
    pub name: &'a str,
    pub found: Option<&'a V>,
    pub wanted: Option<&'a V>,
}

/// An element whose value changes is among both.
pub struct ElementChanges<'a> {
    pub set: &'a str,
    pub gone: Selection<'a>,
    pub new: Selection<'a>,
}

pub struct Changes<'a> {
    pub new_counters: Vec<&'a str>,
    pub sets: Vec<Change<'a, Set>>,
    pub chains: Vec<Change<'a, Chain>>,
    pub elements: Vec<ElementChanges<'a>>,
}

impl<'a> Changes<'a> {
    pub fn between(found: &'a Contents, wanted: &'a Contents) -> Self {
        let sets: BTreeSet<_> = found
            .elements
            .keys()
            .chain(wanted.elements.keys())
            .collect();
        let elements = sets.into_iter().map(|set| {
            let [found, wanted] = [found, wanted].map(|it| it.elements.get(set));
            ElementChanges {
                set,
                gone: found.map(|it| it.beyond(wanted)).unwrap_or_default(),
                new: wanted.map(|it| it.beyond(found)).unwrap_or_default(),
            }
        });
        Self {
            new_counters: wanted
                .counters
                .difference(&found.counters)
                .map(String::as_str)
                .collect(),
            sets: differing(&found.sets, &wanted.sets, Set::eq),
            chains: differing(&found.chains, &wanted.chains, Chain::is_echoed_by),
            elements: elements.collect(),
        }
    }

    pub fn count(&self) -> usize {
        let count = |it: &ElementChanges<'_>| it.gone.iter().len() + it.new.iter().len();
        let elements: usize = self.elements.iter().map(count).sum();
        self.new_counters.len() + self.sets.len() + self.chains.len() + elements
    }
}

fn differing<'a, V>(
    found: &'a BTreeMap<String, V>,
    wanted: &'a BTreeMap<String, V>,
    is_met_by: fn(&V, &V) -> bool,
) -> Vec<Change<'a, V>> {
    let surplus = found.iter().filter(|(name, _)| !wanted.contains_key(*name));
    let surplus = surplus.map(|(name, found)| Change {
        name,
        found: Some(found),
        wanted: None,
    });
    let unmet = wanted.iter().filter_map(|(name, wanted)| {
        let found = found.get(name);
        let is_met = found.is_some_and(|found| is_met_by(wanted, found));
        (!is_met).then_some(Change {
            name,
            found,
            wanted: Some(wanted),
        })
    });
    surplus.chain(unmet).collect()
}
