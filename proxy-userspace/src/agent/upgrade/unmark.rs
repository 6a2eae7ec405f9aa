//! Keeps the new masquerade rule off the flows that layout 2's programs still open.
//!
//! Those programs mark such a flow, and masquerade it themselves. If netfilter did so, a bridge would
//! hand the replies straight to the client, past the hook that restores the frontend's address.

use anyhow::Result;

use crate::linux::nftables::{Chain, Changes, Contents, Field, Hook, Rule, Table, status};

/// It outlives an agent that is killed, as the masquerade rule and the old programs do.
const TABLE: &str = "sluice-layout2";
/// Sluice does its SNAT at 99, and iptables at 100.
const BEFORE_SNAT: i32 = 98;

/// This must come before the first sync.
pub fn install(masquerade_mark: u32) -> Result<()> {
    let unmark = Rule::new()
        .has_any_bit(Field::Mark, masquerade_mark)
        .has_bits(Field::Status, status::DNAT, 0)
        .change_mark(masquerade_mark, 0);
    let chain = Chain::filter(Hook::Postrouting, BEFORE_SNAT, vec![unmark]);
    let contents = Contents {
        chains: [("postrouting".to_owned(), chain)].into(),
        ..Contents::default()
    };
    let mut table = Table::open(TABLE)?;
    let mut transaction = table.begin();
    transaction.delete_table();
    transaction.add_table(false);
    transaction.apply(&Changes::between(&Contents::default(), &contents));
    table.commit(transaction)
}

pub fn remove() -> Result<()> {
    let mut table = Table::open(TABLE)?;
    let mut transaction = table.begin();
    transaction.delete_table();
    table.commit(transaction)
}
