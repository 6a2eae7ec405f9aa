//! Carries a node's flows over a change of maps, around the moment when the programs are switched.

mod export;
mod guard;
mod leftovers;
mod unmark;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::sync::watch;
use tracing::warn;

use self::export::Export;
use crate::{
    bpf::{
        self,
        maps::{Maps, layout_in},
        migration::{self, Migration, layout2},
        pins,
    },
    model::route,
    nat::affinity::{self, Sticky},
    node::tuning::{self, Conntrack},
};

pub struct Upgrade {
    pub migration: Option<Migration>,
    pub maps: Arc<Maps>,
    pub conntrack: Conntrack,
    /// The node has no programs yet, so the table goes first and the verifier after it.
    pub is_first_start: bool,
}

impl Upgrade {
    /// Lets layout 2's programs serve beside the nftables table.
    pub fn before_syncing(&self, masquerade_mark: u32) -> Result<()> {
        match self.migration {
            Some(Migration::FromLayout2(_)) => unmark::install(masquerade_mark),
            _ => Ok(()),
        }
    }

    /// Layout 2's programs go on serving until the nftables table `is_programmed`.
    pub async fn before_switching(self, mut is_programmed: watch::Receiver<bool>) -> Result<Self> {
        match &self.migration {
            None if self.is_first_start => _ = is_programmed.wait_for(|&is_so| is_so).await?,
            None => {}
            Some(Migration::Resize(resize)) => resize.before_switching()?,
            Some(Migration::FromLayout2(old)) => {
                is_programmed.wait_for(|&is_so| is_so).await?;
                if let Err(error) = carry_affinity_over(old) {
                    warn!("clients lose their affinity: {error:#}");
                }
                Export::open(old, Some(&self.maps))?.run()?;
            }
        }
        Ok(self)
    }

    pub fn after_switching(self) -> Result<()> {
        match &self.migration {
            None => {}
            Some(Migration::Resize(resize)) => resize.copy()?,
            Some(Migration::FromLayout2(_)) => leftovers::remove()?,
        }
        if self.migration.is_some() {
            Migration::finish(self.maps.flows.capacity())?;
        }
        if let Err(error) = tuning::restore_unwanted(&self.conntrack) {
            warn!("{error:#}");
        }
        Ok(())
    }
}

fn carry_affinity_over(old: &layout2::Maps) -> Result<()> {
    let clients = old
        .sticky_clients(bpf::now()?)?
        .into_iter()
        .map(|it| Sticky {
            port: route::full_name(&it.port),
            backend: it.backend,
            client: it.client,
            remaining: Duration::from_millis(it.remaining_millis.into()),
        });
    affinity::restore(clients)
}

/// The maps of layout 2 that attached programs may still use.
fn layout2_in_use() -> Result<Option<layout2::Maps>> {
    for folder in [pins::maps(), migration::former()] {
        if layout_in(&folder)? == Some(layout2::VERSION) {
            return layout2::Maps::open_in(&folder).map(Some);
        }
    }
    Ok(None)
}

/// For the init container, which may write sysctls where the agent may not. It runs while layout
/// 2's programs still serve, and their connections need conntrack to stay liberal.
pub fn restore_sysctls(wanted: &Conntrack) -> Result<()> {
    layout2_in_use()?
        .as_ref()
        .map(export::make_liberal)
        .transpose()?;
    tuning::restore_unwanted(wanted)
}

/// For `sluice cleanup`, on a node that an agent of layout 2 has served.
pub fn leave_layout2() -> Result<()> {
    let export = |old: layout2::Maps| Export::open(&old, None)?.run();
    let exported = layout2_in_use().and_then(|old| old.map_or(Ok(()), export));
    exported.and(leftovers::remove())
}
