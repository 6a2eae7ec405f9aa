//! nftables over netlink (`nf_tables.h`). iptables-nft keeps its rules here too.

mod edit;

use std::fmt;

use anyhow::{Context as _, Result};
use nix::errno::Errno;
use proxy_common::net::Family;

use super::{BUILT_IN, Chain, Edit, Removal, Rule, Verdict, matches, prefix};
use crate::linux::netlink::{Attributes, Header, Netlink, Writer, errno, if_present};

const SUBSYSTEM: u8 = 10;
const NEW_TABLE: u8 = 0;
const GET_TABLE: u8 = 1;
const DELETE_TABLE: u8 = 2;
const NEW_CHAIN: u8 = 3;
const GET_CHAIN: u8 = 4;
const DELETE_CHAIN: u8 = 5;
const NEW_RULE: u8 = 6;
const GET_RULE: u8 = 7;
const DELETE_RULE: u8 = 8;
const GET_ELEMENTS: u8 = 13;

const INET: u8 = 1;
const IP: u8 = 2;
const IP6: u8 = 10;

/// In a table, a chain and a rule alike.
const TABLE_NAME: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
/// The type of an entry there, which its length follows.
const COMMENT: u8 = 0;
const LIST_ELEMENT: u16 = 1;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;

const DROP: u32 = 0;
const ACCEPT: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    family: u8,
    name: String,
}

/// Those that see IP packets on their way through the stack.
pub fn tables() -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    let dumped = Netlink::netfilter().and_then(|netlink| {
        let header = Header::netfilter(SUBSYSTEM, GET_TABLE, 0);
        netlink.dump(
            header,
            |_| {},
            |family, table| {
                let name = table.text(TABLE_NAME).unwrap_or_default().to_owned();
                tables.push(Table { family, name });
                Ok(())
            },
        )
    });
    tables.retain(|table| [INET, IP, IP6].contains(&table.family));
    match dumped {
        // The kernel has no nftables.
        Err(error) if matches!(errno(&error), Some(Errno::EINVAL | Errno::EPROTONOSUPPORT)) => {
            Ok(tables)
        }
        other => other.map(|()| tables).context("listing nftables' tables"),
    }
}

impl Table {
    pub fn delete(&self) -> Result<()> {
        let mut change = self.change();
        change.add(DELETE_TABLE, 0, |_| {});
        change.commit(&mut Netlink::netfilter()?)
    }

    /// Leaves the table with one empty chain. Nobody sees it without any.
    pub fn empty_but_for(&self, chain: &str) -> Result<()> {
        let mut change = self.change();
        change.add(DELETE_TABLE, 0, |_| {});
        change.add(NEW_TABLE, 0, |_| {});
        change.add(NEW_CHAIN, 0, |new| _ = new.text(CHAIN_NAME, chain));
        change.commit(&mut Netlink::netfilter()?)
    }

    pub fn change(&self) -> Change<'_> {
        let mut requests = Writer::default();
        requests.message(Change::BEGIN, |_| {});
        Change {
            table: self,
            requests,
        }
    }

    /// Visits the keys of a set or a map.
    pub fn each_key(&self, set: &str, mut visit: impl FnMut(&[u8])) -> Result<()> {
        const SET: u16 = 2;
        const ELEMENTS: u16 = 3;
        const KEY: u16 = 1;
        Netlink::netfilter()?.dump(
            Header::netfilter(SUBSYSTEM, GET_ELEMENTS, self.family),
            |filter| _ = filter.text(TABLE_NAME, &self.name).text(SET, set),
            |_, list| {
                let elements = list.nested(ELEMENTS).iter();
                elements
                    .filter_map(|(_, element)| Attributes(element).nested(KEY).get(DATA_VALUE))
                    .for_each(&mut visit);
                Ok(())
            },
        )
    }

    fn rules(&self, chain: &str) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        Netlink::netfilter()?.dump(
            Header::netfilter(SUBSYSTEM, GET_RULE, self.family),
            |filter| {
                filter.text(TABLE_NAME, &self.name).text(RULE_CHAIN, chain);
            },
            |_, rule| {
                rules.push(parse_rule(self.family, rule));
                Ok(())
            },
        )?;
        Ok(rules)
    }
}

impl super::Table for Table {
    fn name(&self) -> &str {
        &self.name
    }

    fn family(&self) -> Option<Family> {
        match self.family {
            IP => Some(Family::V4),
            IP6 => Some(Family::V6),
            _ => None,
        }
    }

    fn is_legacy(&self) -> bool {
        false
    }

    fn has_chain(&self, name: &str) -> Result<bool> {
        let asked = Netlink::netfilter()?.ask(
            Header::netfilter(SUBSYSTEM, GET_CHAIN, self.family),
            |chain| _ = chain.text(TABLE_NAME, &self.name).text(CHAIN_NAME, name),
            |_| {},
        );
        Ok(if_present(asked)?.is_some())
    }

    fn chains(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Chain>> {
        let mut chains = Vec::new();
        Netlink::netfilter()?.dump(
            Header::netfilter(SUBSYSTEM, GET_CHAIN, self.family),
            |_| {},
            |_, chain| {
                if chain.text(TABLE_NAME) == Some(&self.name) {
                    chains.push(parse_chain(chain));
                }
                Ok(())
            },
        )?;
        for chain in chains.iter_mut().filter(|chain| wanted(&chain.name)) {
            chain.rules = self.rules(&chain.name)?;
        }
        Ok(chains)
    }

    fn remove(
        &self,
        wanted: &dyn Fn(&str) -> bool,
        choose: &dyn Fn(&[Chain]) -> Removal,
    ) -> Result<bool> {
        self.apply(&Edit {
            removal: choose(&self.chains(wanted)?),
            ..Edit::default()
        })
    }

    /// Asks for each by name, because kube-proxy's tables can have a hundred thousand chains.
    fn named(&self, names: &[&str]) -> Result<Vec<Chain>> {
        let (mut netlink, mut chains) = (Netlink::netfilter()?, Vec::new());
        for name in names {
            let built_in = (0..).zip(BUILT_IN).find(|(_, known)| known == name);
            if_present(netlink.ask(
                Header::netfilter(SUBSYSTEM, GET_CHAIN, self.family),
                |chain| _ = chain.text(TABLE_NAME, &self.name).text(CHAIN_NAME, name),
                |chain| {
                    // With `nft`, any chain can be given a built-in chain's name.
                    if chain.nested(CHAIN_HOOK).be32(HOOK_NUMBER) == built_in.map(|(hook, _)| hook)
                    {
                        chains.push(parse_chain(chain));
                    }
                },
            ))?;
        }
        for chain in &mut chains {
            chain.rules = self.rules(&chain.name)?;
        }
        Ok(chains)
    }

    fn edit(&self, names: &[&str], choose: &dyn Fn(&[Chain]) -> Edit) -> Result<bool> {
        self.apply(&choose(&self.named(names)?))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            IP => "ip",
            IP6 => "ip6",
            _ => "inet",
        };
        write!(f, "table {family} {}", self.name.escape_debug())
    }
}

fn parse_chain(chain: Attributes<'_>) -> Chain {
    Chain {
        name: chain.text(CHAIN_NAME).unwrap_or_default().to_owned(),
        rules: Vec::new(),
    }
}

/// Follows loads from the packet into the comparisons after them.
fn parse_rule(family: u8, attributes: Attributes<'_>) -> Rule {
    const EQUAL: u32 = 0;
    /// Stands for the packet's metadata, where a load from the packet has a header.
    const META: u32 = u32::MAX;
    const MARK: u32 = 3;

    let mut rule = Rule {
        id: attributes.array(RULE_HANDLE).map_or(0, u64::from_be_bytes),
        comment: match attributes.get(RULE_USER_DATA) {
            Some([COMMENT, _, comment @ ..]) => super::text(comment).map(str::to_owned),
            _ => None,
        },
        ..Rule::default()
    };
    let (mut loaded, mut mask) = (None, None);
    for (_, expression) in attributes.nested(RULE_EXPRESSIONS).iter() {
        let data = Attributes(expression).nested(EXPRESSION_DATA);
        let value = |kind| data.nested(kind).get(DATA_VALUE);
        // The numbers are each expression's own attributes.
        match Attributes(expression).text(EXPRESSION_NAME) {
            Some("payload") => (loaded, mask) = (data.be32(2).zip(data.be32(3)), None),
            Some("meta") => (loaded, mask) = (data.be32(2).map(|key| (META, key)), None),
            Some("bitwise") => mask = value(4),
            Some("cmp") if data.be32(2) == Some(EQUAL) => {
                let value = value(3).unwrap_or_default();
                let mask = mask.or_else(|| [0xff; 16].get(..value.len()));
                let mask = mask.unwrap_or_default();
                match (loaded.take(), family) {
                    (Some((NETWORK_HEADER, 16)), IP | INET) => {
                        rule.destination = prefix(4, value, mask);
                    }
                    (Some((NETWORK_HEADER, 24)), IP6 | INET) => {
                        rule.destination = prefix(16, value, mask);
                    }
                    (Some((TRANSPORT_HEADER, 2)), _) => {
                        rule.destination_port = value.try_into().ok().map(u16::from_be_bytes);
                    }
                    (Some((META, MARK)), _) if value == mask => {
                        rule.mark = value.try_into().ok().map(u32::from_ne_bytes);
                    }
                    _ => {}
                }
            }
            Some("match") => {
                if let Some((name, info)) = data.text(1).zip(data.get(3)) {
                    matches::read(name, info, &mut rule);
                }
            }
            Some("target") => {
                let target = data.text(1).zip(data.get(3));
                rule.action = target.and_then(|(name, info)| matches::action(name, info));
            }
            Some("immediate") => {
                let verdict = data.nested(2).nested(DATA_VERDICT);
                rule.jumps_to = verdict.text(2).map(str::to_owned);
                rule.verdict = match verdict.be32(1) {
                    Some(ACCEPT) => Some(Verdict::Accept),
                    Some(DROP) => Some(Verdict::Drop),
                    _ => None,
                };
            }
            _ => loaded = None,
        }
    }
    rule
}

/// A transaction on one table.
pub struct Change<'a> {
    table: &'a Table,
    requests: Writer,
}

impl Change<'_> {
    const BEGIN: Header = Header::new(16, [0, 0, 0, SUBSYSTEM]);
    const END: Header = Header::new(17, [0, 0, 0, SUBSYSTEM]);

    fn add(&mut self, operation: u8, flags: u16, attributes: impl FnOnce(&mut Writer)) {
        let header = Header::netfilter(SUBSYSTEM, operation, self.table.family);
        self.requests.message(header.with(flags), |request| {
            attributes(request.text(TABLE_NAME, &self.table.name));
        });
    }

    pub fn commit(mut self, netlink: &mut Netlink) -> Result<()> {
        self.requests.message(Self::END, |_| {});
        let errors = netlink.tell(&self.requests);
        errors
            .and_then(|errors| errors.first().map_or(Ok(()), |&error| Err(error.into())))
            .with_context(|| format!("changing {}", self.table))
    }
}
