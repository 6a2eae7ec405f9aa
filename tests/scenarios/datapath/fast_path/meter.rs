//! Counts what netfilter sees of a flow, by netfilter's own counters.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use lab::{Connection, Datagrams, Lab, Machine, Outcome, Pod, Protocol, eventually};

const EXCHANGES: u64 = 40;

/// An iptables rule, first in its chain until it is dropped.
pub struct Rule<'a> {
    node: &'a Machine,
    removal: String,
}

impl<'a> Rule<'a> {
    /// Knows the pod by its device on the first node, as NetworkPolicy engines do.
    pub fn dropping_all_of(lab: &'a Lab, pod: &Pod) -> Result<Self> {
        let device = if lab.shape.network.has_bridge() {
            "-m physdev --physdev-in"
        } else {
            "-i"
        };
        Self::add(
            lab,
            lab.node(0),
            &format!("FORWARD {device} {} -j DROP", pod.link()),
        )
    }

    pub fn add(lab: &Lab, node: &'a Machine, rule: &str) -> Result<Self> {
        let iptables = lab.family.iptables();
        node.run(&format!("{iptables} -I {rule}"))?;
        let removal = format!("{iptables} -D {rule}");
        Ok(Self { node, removal })
    }
}

impl Drop for Rule<'_> {
    fn drop(&mut self) {
        // If it stays, the next scenario says so.
        let _ = self.node.run(&self.removal);
    }
}

/// A flow of either protocol.
pub enum Talk {
    Tcp(Connection),
    Udp(Datagrams, SocketAddr),
}

impl Talk {
    pub fn open(lab: &Lab, client: &Machine, protocol: Protocol, to: SocketAddr) -> Result<Self> {
        Ok(match protocol {
            Protocol::Tcp => Self::Tcp(client.connect(to)?),
            Protocol::Udp => Self::Udp(client.udp(lab.family)?, to),
        })
    }

    pub fn connection(&mut self) -> Result<&mut Connection> {
        match self {
            Self::Tcp(connection) => Ok(connection),
            Self::Udp(..) => bail!("the flow is UDP"),
        }
    }

    pub fn ask(&mut self) -> Result<Outcome> {
        match self {
            Self::Tcp(connection) => connection.ask(),
            Self::Udp(socket, to) => socket.ask(*to),
        }
    }

    /// Soon gives up on UDP.
    pub fn glance(&mut self) -> Result<Outcome> {
        match self {
            Self::Tcp(connection) => connection.ask(),
            Self::Udp(socket, to) => socket.glance(*to),
        }
    }

    /// Returns by how much `count` grows during some exchanges, in packets for each.
    pub fn measure(&mut self, count: impl Fn() -> Result<u64>) -> Result<f64> {
        let before = count()?;
        (0..EXCHANGES).try_for_each(|_| self.ask()?.answer().map(drop))?;
        let grown = u32::try_from(count()? - before)?;
        Ok(f64::from(grown) / f64::from(u32::try_from(EXCHANGES)?))
    }
}

/// Counts forwarded packets, before any filter.
pub struct Meter<'a> {
    node: &'a Machine,
    listing: String,
    rules: Vec<Rule<'a>>,
}

impl<'a> Meter<'a> {
    /// Of the packets to and from `backend`.
    pub fn on(lab: &Lab, node: &'a Machine, backend: &Machine) -> Result<Self> {
        let address = backend.address(lab.family);
        Self::matching(
            lab,
            node,
            &[format!("-d {address}"), format!("-s {address}")],
        )
    }

    pub fn matching(lab: &Lab, node: &'a Machine, matches: &[String]) -> Result<Self> {
        Self::in_chain(lab, node, "FORWARD", matches)
    }

    /// Of the packets that reach `pod` itself.
    pub fn at_input(lab: &Lab, pod: &'a Machine, matched: &str) -> Result<Self> {
        Self::in_chain(lab, pod, "INPUT", &[matched.to_owned()])
    }

    fn in_chain(lab: &Lab, node: &'a Machine, chain: &str, matches: &[String]) -> Result<Self> {
        let add = |matched| Rule::add(lab, node, &format!("{chain} -t mangle {matched}"));
        Ok(Self {
            node,
            listing: format!("{} -t mangle -vS {chain}", lab.family.iptables()),
            rules: matches.iter().map(add).collect::<Result<_>>()?,
        })
    }

    pub fn read(&self) -> Result<u64> {
        let listing = self.node.run(&self.listing)?;
        let packets = |rule: &str| {
            rule.split(" -c ")
                .nth(1)?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        };
        let rules = listing.lines().filter(|line| line.starts_with("-A"));
        let counts: Option<u64> = rules.take(self.rules.len()).map(packets).sum();
        counts.with_context(|| format!("no counts in {listing}"))
    }

    pub fn sees_little_of(&self, talk: &mut Talk) -> Result<()> {
        self.sees(talk, "the flow is on the fast path", |seen| seen < 0.2)
    }

    /// Waits until the packets that it sees for each exchange are as `expected`.
    pub fn sees(&self, talk: &mut Talk, what: &str, expected: fn(f64) -> bool) -> Result<()> {
        eventually(what, || {
            let seen = talk.measure(|| self.read())?;
            ensure!(expected(seen), "netfilter saw {seen} packets an exchange");
            Ok(())
        })
    }
}
