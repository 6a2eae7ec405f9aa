//! Reads the qdiscs and filters of classic TC.

use std::{collections::BTreeMap, io};

use anyhow::{Context as _, Result};
use bytemuck::{Pod, Zeroable};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc::{self, RTM_DELQDISC, RTM_GETQDISC, RTM_GETTFILTER, TCA_KIND};

use super::attach::{CLSACT_HANDLE, CLSACT_PRIORITY, Hook};
use crate::kernel::netlink::{self, Netlink};

/// The parent of an `ingress` or `clsact` qdisc.
const HOOKS: u32 = 0xffff_fff1;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    family: u32,
    device: u32,
    handle: u32,
    parent: u32,
    /// A filter's priority is the upper half.
    info: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Qdiscs {
    /// `ingress` or `clsact`.
    pub for_hooks: Option<String>,
    /// The kinds of the root qdisc and those beneath it.
    pub queues: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter {
    Ours,
    /// With its kind.
    Foreign(String),
}

pub struct Classic(Netlink);

impl Classic {
    pub fn open() -> Result<Self> {
        Ok(Self(Netlink::open(NETLINK_ROUTE)?))
    }

    /// By device.
    pub fn qdiscs(&mut self) -> Result<BTreeMap<u32, Qdiscs>> {
        let mut all = BTreeMap::<_, Qdiscs>::new();
        let listed = self.list(RTM_GETQDISC, Header::default());
        for (header, kind) in listed.context("listing qdiscs")? {
            let qdiscs = all.entry(header.device).or_default();
            match header.parent {
                HOOKS => qdiscs.for_hooks = Some(kind),
                _ => qdiscs.queues.push(kind),
            }
        }
        Ok(all)
    }

    /// In the order in which they run.
    pub fn filters(&mut self, device: u32, qdiscs: &Qdiscs, hook: Hook) -> Result<Vec<Filter>> {
        let parent = match (qdiscs.for_hooks.as_deref(), hook) {
            (Some(_), Hook::Ingress) => HOOKS + 1,
            (Some("clsact"), Hook::Egress) => HOOKS + 2,
            _ => return Ok(Vec::new()),
        };
        let request = Header {
            device,
            parent,
            ..Header::default()
        };
        let listed = self.list(RTM_GETTFILTER, request);
        let listed = listed.context("listing filters")?.into_iter();
        // Each priority has a heading with no handle.
        let filters = listed.filter(|(header, _)| header.handle != 0);
        let ours = (u32::from(CLSACT_PRIORITY), u32::from(CLSACT_HANDLE), "bpf");
        Ok(filters
            .map(|(header, kind)| {
                if (header.info >> 16, header.handle, kind.as_str()) == ours {
                    Filter::Ours
                } else {
                    Filter::Foreign(kind)
                }
            })
            .collect())
    }

    pub fn remove_clsact(&mut self, device: u32) -> Result<()> {
        let request = Header {
            device,
            parent: HOOKS,
            ..Header::default()
        };
        match self.0.ask(RTM_DELQDISC, bytemuck::bytes_of(&request)) {
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
                Err(error).context("removing a `clsact` qdisc")
            }
            _ => Ok(()),
        }
    }

    fn list(&mut self, what: u16, request: Header) -> io::Result<Vec<(Header, String)>> {
        let answers = self.0.dump(what, bytemuck::bytes_of(&request))?;
        let parsed = answers.iter().filter_map(|answer| {
            let (header, attributes) = netlink::split(answer)?;
            let kind = netlink::attribute(attributes, TCA_KIND).unwrap_or_default();
            let kind = String::from_utf8_lossy(&kind);
            Some((header, kind.trim_end_matches('\0').to_owned()))
        });
        Ok(parsed.collect())
    }
}
