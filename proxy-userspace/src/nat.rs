//! The kernel path: the nftables table `inet sluice`, which translates, masquerades and refuses new
//! flows as kube-proxy's rules would, and the few rules that must stand in iptables' own tables.

pub mod affinity;
mod base;
mod blame;
pub mod failover;
mod frontend;
pub mod iptables;
mod layout;
pub mod meter;
mod names;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::net::L4Addr;
use tracing::warn;

pub use self::{
    layout::{Layout, Node},
    names::{METRICS_LOG_GROUP, TABLE, TOP_LOG_GROUP, TRACE_LOG_GROUP},
};
use crate::{
    linux::{
        netlink::Interrupted,
        nftables::{Changes, Contents, Table},
    },
    model::route::RouteChange,
};

/// How often a table is read again because somebody has committed something meanwhile.
const READ_ATTEMPTS: usize = 3;
/// How long a sync waits for a pause in those commits, before it reads the table regardless.
const READ_PATIENCE: Duration = Duration::from_secs(3);

pub struct Written {
    pub objects: usize,
    /// Whether somebody else had changed the table.
    pub was_disturbed: bool,
}

/// Keeps the table equal to its layout.
pub struct Nat {
    table: Table,
    layout: Layout,
    /// Whether the kernel has the layout, unless somebody else has changed it.
    is_written: bool,
    /// The kernel's number for the table that was written.
    handle: Option<u64>,
    /// The generation of nftables in which that was last certain.
    verified_in: Option<u32>,
    refused: Vec<(L4Addr, String)>,
    leased_at: Option<Instant>,
}

impl Nat {
    pub fn open() -> Result<Self> {
        Ok(Self {
            table: Table::open(TABLE)?,
            layout: Layout::default(),
            is_written: false,
            handle: None,
            verified_in: None,
            refused: Vec::new(),
            leased_at: None,
        })
    }

    /// Writes the changes in one transaction. A Service port that the kernel would not have in it
    /// stays as it was, and is [refused](Self::take_refused).
    pub fn update(&mut self, routes: &[RouteChange], node: Node) -> Result<Written> {
        let former: Vec<_> = (routes.iter())
            .filter_map(|(socket, new)| {
                let old = self.layout.route(socket)?;
                (new.as_ref() != Some(old)).then(|| (*socket, old.clone()))
            })
            .collect();
        let error = match self.update_all(routes, node) {
            Ok(written) => return Ok(written),
            Err(error) => error,
        };
        let node = self.layout.node.clone();
        let mut culprits = blame::culprits(routes, &node);
        if culprits.is_empty() {
            culprits = blame::culprits(&self.layout.routes(), &node);
        }
        if culprits.is_empty() {
            return Err(error);
        }
        let mut former: HashMap<_, _> = former.into_iter().collect();
        let undone = culprits.iter().map(|it| (it.0, former.remove(&it.0)));
        self.layout.replace(&undone.collect::<Vec<_>>(), node);
        self.refused.extend(culprits);
        Ok(Written {
            objects: self.repair()?,
            was_disturbed: false,
        })
    }

    /// The frontends whose routes the updates since the last call have left out, and why.
    pub fn take_refused(&mut self) -> Vec<(L4Addr, String)> {
        mem::take(&mut self.refused)
    }

    fn update_all(&mut self, routes: &[RouteChange], node: Node) -> Result<Written> {
        let written = |was_disturbed| {
            move |objects| Written {
                objects,
                was_disturbed,
            }
        };
        if !self.is_written || !self.layout.node.has_same_clients(&node) {
            self.layout.replace(routes, node);
            return self.repair().map(written(false));
        }
        let [before, after] = self.layout.change(routes, node);
        let changes = Changes::between(&before, &after);
        if changes.count() == 0 {
            return Ok(written(false)(0));
        }
        let mut transaction = self.table.begin();
        transaction.apply(&changes);
        if self.table.commit(transaction).is_err() {
            // Somebody has changed the table, or flushed the whole ruleset.
            return self.repair().map(written(true));
        }
        self.verified_in = self
            .verified_in
            .map(|generation| generation.wrapping_add(1));
        Ok(written(false)(changes.count()))
    }

    /// Has the table go on passing backends over, if it passes over any.
    pub fn renew_lease(&mut self) -> Result<()> {
        if !self.is_written || !self.layout.has(failover::LEASE) {
            self.leased_at = None;
        } else if (self.leased_at).is_none_or(|it| it.elapsed() >= failover::RENEWAL_AFTER) {
            let mut transaction = self.table.begin();
            failover::renew_lease(&mut transaction);
            self.table.commit(transaction)?;
            self.verified_in = self.verified_in.map(|it| it.wrapping_add(1));
            self.leased_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Whether anybody has committed anything to nftables since the table was last verified.
    pub fn is_in_doubt(&mut self) -> Result<bool> {
        Ok(self.is_written && self.verified_in != Some(self.table.generation()?))
    }

    /// A quick look for what a firewall's reload does: the table is gone, emptied, or an old copy.
    pub fn is_flushed(&mut self) -> Result<bool> {
        Ok(self.table.active_handle()? != self.handle
            || self.table.count_rules(names::SERVICES)? == 0)
    }

    /// Like [`Self::repair`], for a table that is probably right. If others' commits keep it from
    /// being read, it stays as it is, and in doubt.
    pub fn audit(&mut self) -> Result<usize> {
        let generation = self.table.generation()?;
        match read(&mut self.table) {
            Err(error) if error.is::<Interrupted>() => Ok(0),
            found => self.correct(generation, found),
        }
    }

    /// Reads the whole table, and writes what differs. Returns how many objects that took.
    pub fn repair(&mut self) -> Result<usize> {
        self.is_written = false;
        let generation = self.table.generation()?;
        let start = Instant::now();
        let found = loop {
            match read(&mut self.table) {
                Err(error) if error.is::<Interrupted>() => {}
                found => break found,
            }
            if start.elapsed() >= READ_PATIENCE {
                // Those commits leave the table in doubt, so an audit follows.
                break self.table.read_despite_commits();
            }
        };
        self.correct(generation, found)
    }

    fn correct(&mut self, generation: u32, found: Result<Option<Contents>>) -> Result<usize> {
        self.is_written = false;
        let wanted = self.layout.whole();
        let repaired = found.and_then(|found| self.write(found.as_ref(), &wanted));
        let count = match repaired {
            Ok(count) => count,
            Err(error) => {
                // Only the clients' affinity and the counters are lost.
                let count = self.write(None, &wanted)?;
                warn!("{error:#}; so the table has been made anew");
                count
            }
        };
        self.handle = self.table.active_handle()?;
        self.is_written = true;
        self.verified_in = Some(generation.wrapping_add((count > 0).into()));
        Ok(count)
    }

    fn write(&mut self, found: Option<&Contents>, wanted: &Contents) -> Result<usize> {
        let (mut transaction, empty) = (self.table.begin(), Contents::default());
        if found.is_none() {
            transaction.delete_table();
            transaction.add_table(false);
        }
        let changes = Changes::between(found.unwrap_or(&empty), wanted);
        if changes.count() > 0 {
            transaction.apply(&changes);
            self.table.commit(transaction)?;
        }
        Ok(changes.count())
    }
}

/// Returns `None` if there is no table.
pub fn read(table: &mut Table) -> Result<Option<Contents>> {
    (1..READ_ATTEMPTS).fold(table.read(), |outcome, _| outcome.or_else(|_| table.read()))
}

/// What the table has counted, by the counters' names.
pub fn counters() -> Result<BTreeMap<String, u64>> {
    Table::open(TABLE)?.counters()
}

/// Flows stay in conntrack, and go on as soon as any other NAT rules are there.
pub fn remove() -> Result<()> {
    let mut table = Table::open(TABLE)?;
    let mut transaction = table.begin();
    transaction.delete_table();
    table.commit(transaction).and(iptables::remove())
}
