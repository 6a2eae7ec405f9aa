//! Removes what only layout 2 needed: a program, routing rules for frontends in the node's
//! subnets, and a table for the time of the upgrade.

use anyhow::{Context as _, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc::{AF_INET, AF_INET6, RT_SCOPE_NOWHERE, RTA_TABLE, RTM_DELROUTE, RTM_DELRULE};

use super::unmark;
use crate::{
    bpf::pins,
    linux::netlink::{Header, Netlink},
};

const TABLE: u32 = 0x51ce;

pub fn remove() -> Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE).context("removing routing rules")?;
    for family in [AF_INET, AF_INET6] {
        // Each request removes the first match, and fails once there is none. A rule's header and a
        // route's have one length, and its table is the same attribute in both.
        for (kind, scope) in [(RTM_DELRULE, 0), (RTM_DELROUTE, RT_SCOPE_NOWHERE)] {
            let header = Header::new(kind, [family.try_into()?, 0, 0, 0]);
            let mut remove_one = || {
                netlink.ask(
                    header,
                    |request| {
                        request.raw(&[0, 0, scope, 0, 0, 0, 0, 0]);
                        request.put(RTA_TABLE, TABLE.to_ne_bytes());
                    },
                    |_| {},
                )
            };
            while remove_one().is_ok() {}
        }
    }
    pins::remove(&pins::programs().join("sluice_lo"))?;
    unmark::remove()
}
