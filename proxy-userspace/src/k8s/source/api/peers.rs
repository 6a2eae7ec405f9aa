//! Watches all Nodes while direct server return needs them. Every node watching every Node is a
//! load on the server, so it lasts no longer than that.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tracing::warn;

use super::{Changes, Servers, resource::Resource};
use crate::model::{
    cluster::{Change, Update},
    peer::PeerObject,
    service::Service,
};

/// How long the changes of Services wait for the Nodes. Those of endpoints never do.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the sync may take to want the Nodes that were listed for it.
const UNCLAIMED: Duration = Duration::from_mins(2);

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Unlisted,
    Awaited,
    /// They are listed, or have been waited for in vain.
    Settled,
}

#[derive(Default)]
pub struct Peers(watch::Sender<State>);

impl Peers {
    /// Passes `services` on. The first that asks for direct return comes after the Nodes, without
    /// which its flows would be masqueraded.
    pub async fn precede(
        &self,
        mut services: mpsc::Receiver<Change>,
        changes: &Changes,
    ) -> Result<()> {
        while let Some(change) = services.recv().await {
            if *self.0.borrow() != State::Settled && asks_for_direct_return(&change) {
                self.0.send_replace(State::Awaited);
                if timeout(PATIENCE, self.reach(State::Settled)).await.is_err() {
                    warn!("the Nodes are not listed yet; dsr Services use NAT until they are");
                    self.0.send_replace(State::Settled);
                }
            }
            changes.send(change).await?;
        }
        Ok(())
    }

    pub async fn follow(
        &self,
        servers: &Servers,
        mut is_wanted: watch::Receiver<bool>,
        changes: &Changes,
    ) -> Result<()> {
        let nodes = Resource::<PeerObject>::new(Change::Peers);
        loop {
            tokio::select! {
                wanted = is_wanted.wait_for(|&is| is) => if wanted.is_err() {
                    return Ok(());
                },
                () = self.reach(State::Awaited) => {}
            }
            let (sender, mut receiver) = mpsc::channel(1);
            let pass_on = async {
                while let Some(change) = receiver.recv().await {
                    changes.send(change).await?;
                    self.0.send_replace(State::Settled);
                }
                anyhow::Ok(())
            };
            let unwanted = async {
                drop(timeout(UNCLAIMED, is_wanted.wait_for(|&is| is)).await);
                drop(is_wanted.wait_for(|&is| !is).await);
            };
            tokio::select! {
                ended = nodes.follow(servers, &sender) => ended?,
                ended = pass_on => ended?,
                () = unwanted => {}
            }
            self.0.send_replace(State::Unlisted);
            changes.send(Change::PeersUnwatched).await?;
        }
    }

    async fn reach(&self, state: State) {
        drop(self.0.subscribe().wait_for(|&now| now == state).await);
    }
}

fn asks_for_direct_return(change: &Change) -> bool {
    match change {
        Change::Services(Update::Listed(all) | Update::ListedBut(all, _)) => {
            all.values().any(Service::returns_directly)
        }
        Change::Services(Update::Changed(_, Some(service))) => service.returns_directly(),
        _ => false,
    }
}
