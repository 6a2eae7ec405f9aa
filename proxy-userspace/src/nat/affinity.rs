//! Session affinity: which backend a client sticks to. The table alone keeps that, in a set for
//! each backend.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use proxy_common::net::{Address, L4Addr};

use super::names::{self, TABLE};
use crate::linux::nftables::Table;

/// The same in every version, so that a set outlasts the agent. `port` is a Service port's full name.
pub(super) fn set(port: &str, backend: &L4Addr) -> String {
    // FNV-1a.
    let hash = format!("{port} {backend}")
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
    format!("affinity-{hash:016x}")
}

/// The first of `backends` that `client` sticks to.
pub fn find(port: &str, client: Address, backends: &[L4Addr]) -> Result<Option<L4Addr>> {
    let (mut table, key) = (Table::open(TABLE)?, names::octets(&client));
    for backend in backends {
        if table.has_element(&set(port, backend), key)? {
            return Ok(Some(*backend));
        }
    }
    Ok(None)
}

pub struct Sticky {
    pub port: String,
    pub backend: L4Addr,
    pub client: Address,
    pub remaining: Duration,
}

/// Has clients stick to their backends, where those still get new flows.
pub fn restore(clients: impl IntoIterator<Item = Sticky>) -> Result<()> {
    let mut table = Table::open(TABLE)?;
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for Sticky {
        port,
        backend,
        client,
        remaining,
    } in clients
    {
        by_set
            .entry(set(&port, &backend))
            .or_default()
            .push((names::octets(&client).to_vec(), remaining));
    }
    let present = super::read(&mut table)?.unwrap_or_default().sets;
    let mut transaction = table.begin();
    for (set, keys) in by_set.iter().filter(|(set, _)| present.contains_key(*set)) {
        transaction.add_expiring(set, keys);
    }
    table.commit(transaction)
}
