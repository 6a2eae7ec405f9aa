//! The kernel's connection tracking table, over ctnetlink.

mod entry;
mod events;
mod lifetimes;
mod translation;

use std::mem;

use anyhow::{Context as _, Result};
use nix::{
    errno::Errno,
    libc::{NFPROTO_IPV4, NFPROTO_IPV6},
};
use proxy_common::net::{Family, L4Addr, Protocol, Tuple};
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};

pub use self::{
    entry::{Entry, Stage, Suspect},
    events::{Change, Event, Events},
    lifetimes::Lifetimes,
    translation::Translation,
};
use crate::linux::netlink::{Header, Netlink, Writer, errno, if_present};

const SUBSYSTEM: u8 = 1;
const NEW: u8 = 0;
const GET: u8 = 1;
const DELETE: u8 = 2;
const GET_STATISTICS: u8 = 5;

/// Deletions that are sent together. The errors of all of them fit into the socket's buffer.
const BATCH: u64 = 128;

fn header(operation: u8, family: Option<Family>) -> Header {
    let family = match family {
        None => 0,
        Some(Family::V4) => NFPROTO_IPV4,
        Some(Family::V6) => NFPROTO_IPV6,
    };
    Header::netfilter(SUBSYSTEM, operation, family.to_le_bytes()[0])
}

fn family_of(tuple: &Tuple) -> Family {
    Family::of(tuple.source.ip())
}

/// Asks a question whose answer does not matter.
pub fn greet() -> Result<()> {
    Netlink::netfilter()?.ask(header(GET_STATISTICS, None), |_| {}, |_| {})
}

/// Visits every entry that has ports, in all zones.
pub fn each_entry(visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
    each(None, |_| {}, |_| true, visit)
}

/// Visits UDP entries of one family, in all zones: at least those that `suspect` names, or all.
pub fn each_udp(
    family: Family,
    suspect: Option<Suspect>,
    visit: impl FnMut(&Entry) -> Result<()>,
) -> Result<()> {
    let is_udp = |entry: &Entry| entry.original.protocol == Protocol::UDP;
    each(
        Some(family),
        |request| entry::only_udp(request, suspect),
        is_udp,
        visit,
    )
}

/// Whether a dump can be filtered by an IPv6 address. Many kernels keep just the entries that have
/// another one. It takes a `backend` that a UDP entry leads to, and returns `None` if it cannot tell.
pub fn filters_by_ipv6_address(backend: L4Addr) -> Result<Option<bool>> {
    let mut verdict = None;
    each_udp(Family::V6, Some(Suspect::Backend(backend)), |entry| {
        verdict = Some(verdict != Some(false) && entry.reply.from() == backend);
        Ok(())
    })?;
    Ok(verdict)
}

/// Visits the entries whose destination netfilter translates.
pub fn each_redirected(visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
    each(None, entry::only_redirected, Entry::is_redirected, visit)
}

pub fn each_unanswered_and_untranslated(visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
    let admits = |entry: &Entry| !entry.is_answered && !entry.is_redirected();
    each(None, entry::only_unanswered_and_untranslated, admits, visit)
}

/// A kernel that does not know a filter ignores it, so `admits` has the last word.
fn each(
    family: Option<Family>,
    filter: impl FnOnce(&mut Writer),
    admits: fn(&Entry) -> bool,
    mut visit: impl FnMut(&Entry) -> Result<()>,
) -> Result<()> {
    let dump = Netlink::netfilter()?.dump(header(GET, family), filter, |_, attributes| {
        let entry = Entry::parse(attributes).filter(admits);
        entry.map_or(Ok(()), |entry| visit(&entry))
    });
    dump.context("reading conntrack")
}

/// Looks single entries up, and changes them.
pub struct Conntrack {
    netlink: Netlink,
    doomed: Writer,
    waiting: u64,
    deleted: u64,
}

impl Conntrack {
    pub fn open() -> Result<Self> {
        Ok(Self {
            netlink: Netlink::netfilter().context("opening conntrack")?,
            doomed: Writer::default(),
            waiting: 0,
            deleted: 0,
        })
    }

    /// The entry of the default zone that has this tuple, in either direction.
    pub fn find(&mut self, tuple: &Tuple) -> Result<Option<Entry>> {
        let mut found = None;
        let asked = self.netlink.ask(
            header(GET, Some(family_of(tuple))),
            |request| entry::name_tuple(request, tuple),
            |answer| found = Entry::parse(answer),
        );
        if_present(asked).context("reading conntrack")?;
        Ok(found)
    }

    /// Returns false if another entry has one of its tuples.
    pub fn create(&mut self, translation: &Translation) -> Result<bool> {
        let header = header(NEW, Some(family_of(&translation.original)));
        let asked = self.netlink.ask(
            header.with(NLM_F_CREATE | NLM_F_EXCL),
            |request| translation.write(request),
            |_| {},
        );
        match asked {
            Err(error) if errno(&error) == Some(Errno::EEXIST) => Ok(false),
            other => other.map(|()| true).context("adding to conntrack"),
        }
    }

    /// Has conntrack pass any segment of this TCP connection, since it will miss most of them.
    pub fn make_liberal(&mut self, tuple: &Tuple) -> Result<()> {
        self.change(tuple, entry::be_liberal)
    }

    /// Has conntrack forget which data it has seen go unacknowledged, and which acknowledgment a
    /// reset must follow. The entry lasts for `timeout` seconds from now.
    pub fn forget_window(&mut self, tuple: &Tuple, timeout: u32) -> Result<()> {
        self.change(tuple, |request| {
            entry::forget_window(request);
            entry::set_timeout(request, timeout);
        })
    }

    /// In seconds from now, until its next packet.
    pub fn set_timeout(&mut self, tuple: &Tuple, timeout: u32) -> Result<()> {
        self.change(tuple, |request| entry::set_timeout(request, timeout))
    }

    /// An entry may time out at any moment, so one that is missing is no failure.
    fn change(&mut self, tuple: &Tuple, attributes: impl FnOnce(&mut Writer)) -> Result<()> {
        let request = |request: &mut Writer| {
            entry::name_tuple(request, tuple);
            attributes(request);
        };
        let asked = self
            .netlink
            .ask(header(NEW, Some(family_of(tuple))), request, |_| {});
        if_present(asked)
            .map(drop)
            .context("changing an entry of conntrack")
    }

    /// Deletes this very entry, and no successor with its tuple, by the next [`Self::flush`].
    pub fn delete(&mut self, entry: &Entry) -> Result<()> {
        let header = header(DELETE, Some(family_of(&entry.original)));
        self.doomed.message(header, |request| entry.name(request));
        self.waiting += 1;
        if self.waiting == BATCH {
            self.flush()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let (doomed, sent) = (mem::take(&mut self.doomed), mem::take(&mut self.waiting));
        if sent == 0 {
            return Ok(());
        }
        let errors = self.netlink.tell(&doomed)?;
        self.deleted += sent.saturating_sub(errors.len() as u64);
        // An entry may time out at any moment.
        let failure = errors.into_iter().find(|&error| error != Errno::ENOENT);
        failure
            .map_or(Ok(()), Err)
            .context("deleting from conntrack")
    }

    /// How many entries have been deleted through this handle.
    pub fn deleted(&self) -> u64 {
        self.deleted
    }
}
