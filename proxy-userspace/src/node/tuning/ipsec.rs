//! Tells the programs what keeps the whole node's flows from the fast path.

use std::{future::pending, sync::Arc};

use anyhow::{Context as _, Result};
use netlink_sys::protocols::NETLINK_XFRM;
use nix::errno::Errno;
use proxy_common::node::FastPathBlockers;
use tracing::info;

use crate::{
    bpf::maps::Maps,
    linux::netlink::{Header, Netlink, Subscription, errno},
};

pub struct IpsecWatcher {
    /// `None` on a kernel without IPsec.
    xfrm: Option<(Netlink, Subscription)>,
    known: FastPathBlockers,
}

impl IpsecWatcher {
    pub fn new() -> Result<Self> {
        const POLICY_GROUP: u32 = 4;
        let xfrm = match Netlink::open(NETLINK_XFRM) {
            Err(error) if errno(&error) == Some(Errno::EPROTONOSUPPORT) => None,
            opened => Some((opened?, Subscription::new(NETLINK_XFRM, POLICY_GROUP)?)),
        };
        Ok(Self {
            xfrm,
            known: FastPathBlockers::empty(),
        })
    }

    /// Returns the present obstacles, and logs those that are news.
    pub fn look(&mut self) -> Result<FastPathBlockers> {
        let mut found = FastPathBlockers::empty();
        if let Some((netlink, _)) = &mut self.xfrm {
            let has_policies = has_policies(netlink).context("counting IPsec policies")?;
            found.set(FastPathBlockers::IPSEC, has_policies);
        }
        if found.contains(FastPathBlockers::IPSEC) && self.known.is_empty() {
            info!("the node has IPsec policies, so every flow takes the kernel path");
        } else if found.is_empty() && !self.known.is_empty() {
            info!("nothing keeps the node's flows from the fast path any more");
        }
        self.known = found;
        Ok(found)
    }

    pub async fn follow(mut self, maps: Arc<Maps>) -> Result<()> {
        loop {
            match &self.xfrm {
                Some((_, subscription)) => subscription.notified().await?,
                None => pending().await,
            }
            let found = self.look()?;
            if maps.settings()?.obstacles != found {
                maps.change_settings(|settings| settings.obstacles = found)?;
                maps.new_route_epoch()?;
            }
        }
    }
}

/// A socket's own policies, as an IKE daemon has, touch no other traffic and do not count.
fn has_policies(xfrm: &mut Netlink) -> Result<bool> {
    const GET_COUNTS: Header = Header::new(0x25, [0; 4]);
    const COUNTS: u16 = 1;
    let mut has_any = None;
    xfrm.ask(
        GET_COUNTS,
        |_| {},
        |answer| {
            let by_direction = answer.get(COUNTS).and_then(<[u8]>::first_chunk::<12>);
            has_any = by_direction.map(|counts| *counts != [0; 12]);
        },
    )?;
    has_any.context("the answer has no counts")
}
