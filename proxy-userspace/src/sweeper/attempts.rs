//! Deletes conntrack's entries of attempts to connect to a frontend that nobody translated, as
//! before the node had a proxy, or while a firewall's reload had removed the table.
//!
//! Conntrack takes every later SYN from the same port for that attempt, and passes it on
//! untranslated for two minutes.

use anyhow::Result;
use proxy_common::net::Protocol;
use tracing::debug;

use crate::{
    bpf::maps::Maps,
    linux::conntrack::{self, Conntrack, Stage},
};

pub fn sweep(maps: &Maps) -> Result<()> {
    let mut table = Conntrack::open()?;
    conntrack::each_unanswered_and_untranslated(|entry| {
        if entry.original.protocol != Protocol::UDP
            && entry.stage == Stage::Opening
            && maps.frontend(&entry.original.to())?.is_some()
        {
            table.delete(entry)?;
        }
        Ok(())
    })?;
    table.flush()?;
    debug!("deleted {} untranslated attempts", table.deleted());
    Ok(())
}
