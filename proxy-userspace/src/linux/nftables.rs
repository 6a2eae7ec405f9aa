//! Reads and changes whole `inet` tables of Sluice's own, over netlink (`nf_tables.h`).
//!
//! The rules are encoded as `nft` would, so that it can list them and load them again.

mod contents;
mod elements;
mod read;
mod rule;
mod transaction;
mod type_of;

use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, Result};

pub use self::{
    contents::{BaseChain, Chain, Changes, Contents, Datatype, Hook, Set},
    elements::Value,
    rule::{Field, Rule, Verdict, status},
    transaction::Transaction,
};
use crate::linux::netlink::{Header, Netlink, Writer};

const SUBSYSTEM: u8 = 10;
const INET: u8 = 1;

mod operation {
    pub const NEW_TABLE: u8 = 0;
    pub const GET_TABLE: u8 = 1;
    pub const DELETE_TABLE: u8 = 2;
    pub const NEW_CHAIN: u8 = 3;
    pub const GET_CHAIN: u8 = 4;
    pub const DELETE_CHAIN: u8 = 5;
    pub const NEW_RULE: u8 = 6;
    pub const GET_RULE: u8 = 7;
    pub const DELETE_RULE: u8 = 8;
    pub const NEW_SET: u8 = 9;
    pub const GET_SET: u8 = 10;
    pub const DELETE_SET: u8 = 11;
    pub const NEW_ELEMENTS: u8 = 12;
    pub const GET_ELEMENTS: u8 = 13;
    pub const DELETE_ELEMENTS: u8 = 14;
    pub const GET_GENERATION: u8 = 16;
    pub const NEW_OBJECT: u8 = 18;
    pub const GET_OBJECT: u8 = 19;
}

/// The attributes' numbers. Every kind of object has its table's name first.
mod attribute {
    pub const TABLE: u16 = 1;
    pub const TABLE_FLAGS: u16 = 2;
    pub const CHAIN_NAME: u16 = 3;
    pub const CHAIN_HOOK: u16 = 4;
    pub const CHAIN_POLICY: u16 = 5;
    pub const CHAIN_TYPE: u16 = 7;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const SET_NAME: u16 = 2;
    pub const SET_FLAGS: u16 = 3;
    pub const SET_KEY_TYPE: u16 = 4;
    pub const SET_KEY_LENGTH: u16 = 5;
    pub const SET_DATA_TYPE: u16 = 6;
    pub const SET_DATA_LENGTH: u16 = 7;
    pub const SET_ID: u16 = 10;
    pub const SET_USER_DATA: u16 = 13;
    pub const ELEMENTS: u16 = 3;
    pub const ELEMENT_KEY: u16 = 1;
    pub const ELEMENT_DATA: u16 = 2;
    pub const ELEMENT_TIMEOUT: u16 = 4;
    pub const OBJECT_NAME: u16 = 2;
    pub const OBJECT_TYPE: u16 = 3;
    pub const OBJECT_DATA: u16 = 4;
    pub const LIST_ITEM: u16 = 1;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
    pub const VERDICT_CHAIN: u16 = 2;
}

const COUNTER_OBJECT: u32 = 1;

/// How many generations this process has made. It is locked during each commit.
static OWN_COMMITS: Mutex<u32> = Mutex::new(0);

fn header(operation: u8) -> Header {
    Header::netfilter(SUBSYSTEM, operation, INET)
}

/// One table, and a socket to reach it by. Closing such a socket waits for the kernel to free what
/// was deleted, so it is kept open.
pub struct Table {
    name: &'static str,
    netlink: Netlink,
    /// Whether a dump counts although the kernel had to interrupt it.
    takes_gaps: bool,
}

impl Table {
    pub fn open(name: &'static str) -> Result<Self> {
        let netlink = Netlink::netfilter().context("opening nftables")?;
        Ok(Self {
            name,
            netlink,
            takes_gaps: false,
        })
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.name)
    }

    /// The kernel carries out all of it, or nothing.
    pub fn commit(&mut self, transaction: Transaction) -> Result<()> {
        let mut own = OWN_COMMITS.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.generation()?;
        self.send(&transaction.finish())?;
        // A commit that changes nothing makes no generation.
        *own = own.wrapping_add(self.generation().is_ok_and(|now| now != before).into());
        Ok(())
    }

    fn send(&mut self, batch: &Writer) -> Result<()> {
        let errors = self.netlink.tell(batch);
        let outcome =
            errors.and_then(|errors| errors.first().map_or(Ok(()), |&error| Err(error.into())));
        outcome.with_context(|| format!("changing table inet {}", self.name))
    }

    /// Makes a table that goes with this handle, however the process ends.
    pub fn temporary(name: &'static str, contents: &Contents) -> Result<Self> {
        let mut table = Self::open(name)?;
        table.commit(table.creation(contents)).map(|()| table)
    }

    /// Fails if the kernel would refuse such a table. It changes no rules.
    pub fn rehearse(name: &'static str, contents: &Contents) -> Result<()> {
        let mut table = Self::open(name)?;
        table.send(&table.creation(contents).leave_open())
    }

    fn creation(&self, contents: &Contents) -> Transaction {
        let mut transaction = self.begin();
        transaction.add_table(true);
        transaction.apply(&Changes::between(&Contents::default(), contents));
        transaction
    }

    /// Goes up with every commit but this process's to its own tables.
    pub fn others_generation(&mut self) -> Result<u32> {
        let own = OWN_COMMITS.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(self.generation()?.wrapping_sub(*own))
    }

    /// Goes up with every commit to any table, by anybody.
    pub fn generation(&mut self) -> Result<u32> {
        const ID: u16 = 1;
        let mut generation = None;
        let header = header(operation::GET_GENERATION);
        self.netlink
            .ask(header, |_| {}, |answer| generation = answer.be32(ID))?;
        generation.context("nftables has no generation")
    }
}
