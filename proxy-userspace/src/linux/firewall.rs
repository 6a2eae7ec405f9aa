//! The node's packet filter, as far as Sluice must read others' rules and put its own among them.
//! Both of the kernel's interfaces are spoken directly, so no `nft` or `iptables` program is
//! needed.

mod blob;
pub mod forwarding;
mod legacy;
mod matches;
pub mod nft;

use std::{fmt, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::net::Family;

/// iptables' names for the chains on each hook, by the hook's number.
const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub name: String,
    pub rules: Vec<Rule>,
}

/// What is understood of a rule. It may match on more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// Its handle in nftables, or its offset in a legacy table.
    pub id: u64,
    pub jumps_to: Option<String>,
    pub destination: Option<IpNet>,
    pub destination_port: Option<u16>,
    /// Bits that must all be set in the packet's mark.
    pub mark: Option<u32>,
    /// The states of `--ctstate`.
    pub states: Option<u16>,
    pub comment: Option<String>,
    pub verdict: Option<Verdict>,
    pub action: Option<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
}

/// What one of iptables' target extensions does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Clears these bits of the packet's mark.
    Unmark(u32),
    /// With `--random-fully`.
    Masquerade,
}

/// A rule to be written.
#[derive(Clone, Copy, Debug)]
pub struct NewRule {
    pub condition: Condition,
    pub comment: &'static str,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    Mark(u32),
    States(u16),
    TcpPort(u16),
}

impl Condition {
    pub const INVALID: Self = Self::States(1);
    pub const RELATED_OR_ESTABLISHED: Self = Self::States(4 | 2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Verdict(Verdict),
    Jump(&'static str),
    Action(Action),
}

impl NewRule {
    /// Whether `rule` is this one, as far as it is understood.
    pub fn is(&self, rule: &Rule) -> bool {
        let condition = match (rule.mark, rule.states, rule.destination_port) {
            (None, None, None) => Condition::Always,
            (Some(mark), None, None) => Condition::Mark(mark),
            (None, Some(states), None) => Condition::States(states),
            (None, None, Some(port)) => Condition::TcpPort(port),
            _ => return false,
        };
        let has_target = match self.target {
            Target::Verdict(verdict) => rule.verdict == Some(verdict),
            Target::Jump(chain) => rule.jumps_to.as_deref() == Some(chain),
            Target::Action(action) => rule.action == Some(action),
        };
        has_target
            && condition == self.condition
            && rule.destination.is_none()
            && rule.comment.as_deref() == Some(self.comment)
    }
}

/// A table of either interface.
pub trait Table: fmt::Display {
    fn name(&self) -> &str;

    /// `None` for a table of both families.
    fn family(&self) -> Option<Family>;

    /// Whether `iptables` or `ip6tables` would work on a table of this family.
    fn is_of_one_family(&self) -> bool {
        self.family().is_some()
    }

    fn is_legacy(&self) -> bool;

    fn has_chain(&self, name: &str) -> Result<bool> {
        let chains = self.chains(&|_| false)?;
        Ok(chains.iter().any(|chain| chain.name == name))
    }

    /// All chains, with the rules of those that are `wanted`.
    fn chains(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Chain>>;

    /// Removes what `choose` picks from [`Self::chains`], all at once. Returns whether it picked any.
    fn remove(
        &self,
        wanted: &dyn Fn(&str) -> bool,
        choose: &dyn Fn(&[Chain]) -> Removal,
    ) -> Result<bool>;

    /// Those of these chains that are there, with their rules.
    fn named(&self, names: &[&str]) -> Result<Vec<Chain>>;

    /// Makes the edit that `choose` returns for [`Self::named`], all at once. Returns whether it had one.
    fn edit(&self, names: &[&str], choose: &dyn Fn(&[Chain]) -> Edit) -> Result<bool>;

    /// Only for a table so large that [`Self::named`] is slow: bytes that are quick to get, and that
    /// nearly every change alters.
    fn outline(&self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

#[derive(Debug, Default)]
pub struct Edit {
    /// Chains to hold just these rules. Those that are missing are made.
    pub filled: Vec<(&'static str, Vec<NewRule>)>,
    pub inserted: Vec<Insertion>,
    pub removal: Removal,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.filled.is_empty() && self.inserted.is_empty() && self.removal == Removal::default()
    }
}

#[derive(Debug)]
pub struct Insertion {
    pub chain: &'static str,
    /// A rule's id, or `None` for the top. The same edit may remove that rule.
    pub after: Option<u64>,
    pub rule: NewRule,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Removal {
    /// Each with its chain's name.
    pub rules: Vec<(String, u64)>,
    pub chains: Vec<String>,
}

pub fn tables() -> Result<Vec<Box<dyn Table>>> {
    let mut tables: Vec<Box<dyn Table>> = Vec::new();
    for table in nft::tables()? {
        tables.push(Box::new(table));
    }
    for table in legacy::tables() {
        tables.push(Box::new(table));
    }
    Ok(tables)
}

/// The prefix that an address and its mask match. Both may lack bytes at their end.
fn prefix(length: usize, address: &[u8], mask: &[u8]) -> Option<IpNet> {
    let mut octets = [0; 16];
    octets.get_mut(..address.len())?.copy_from_slice(address);
    let ip = match length {
        4 => IpAddr::from(*octets.first_chunk::<4>()?),
        _ => IpAddr::from(octets),
    };
    let bits: u32 = mask.iter().map(|byte| byte.count_ones()).sum();
    IpNet::new(ip, bits.try_into().ok().filter(|&bits| bits > 0)?).ok()
}

/// The C string that `bytes` start with.
fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()
}
