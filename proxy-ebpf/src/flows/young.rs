//! The programs' side of the [table of young flows](proxy_common::young).

use core::{hint::black_box, mem};

use proxy_common::{
    flow::{Direction, Flow},
    net::Tuple,
    young::{Bucket, Client, Record, WAYS},
};

use crate::{
    bpf::{
        self,
        global::{global, references},
        maps::{YOUNG_BUCKETS, YOUNG_FLOWS, swap, value},
    },
    context::Context,
    lb::algorithms,
};

/// Beyond the table's end.
const NO_SLOT: u32 = u32::MAX;
/// Enough for another CPU to add a record. It may be the same flow's, and must then be waited for.
const LOCK_ATTEMPTS: u32 = 100;

#[inline(always)]
fn bucket_of(client: Client) -> Option<&'static mut Bucket> {
    value(YOUNG_BUCKETS.get_ptr_mut(client.bucket()))
}

#[inline(always)]
fn record_at(slot: u32) -> Option<&'static mut Record> {
    // Or the compiler would add a field's offset before it has checked for null.
    value(YOUNG_FLOWS.get_ptr_mut(slot)).map(black_box)
}

/// The verifier must see the bounds, which the compiler would know to be needless.
#[inline(always)]
fn set_tag(slot: u32, tag: u16) {
    let bucket = value(YOUNG_BUCKETS.get_ptr_mut(slot / WAYS));
    if let Some(place) = bucket.and_then(|it| it.tags.get_mut((black_box(slot) % WAYS) as usize)) {
        *place = tag;
    }
}

#[inline(always)]
pub fn find(key: &Tuple) -> Option<&'static mut Flow> {
    Some(&mut record_at(slot_of(key, Direction::Forward))?.flow)
}

/// The record of the flow that `reply` answers.
#[inline(always)]
pub fn owner(reply: &Tuple) -> Option<&'static mut Record> {
    record_at(slot_of(reply, Direction::Reply))
}

global!(
    pub fn remove(key: &Tuple) {
        // Or another CPU could give the slot to a new flow between these two steps.
        if let Some(bucket) = bucket_of(Client::of(&key.from()))
            && lock(bucket)
        {
            set_tag(slot_of(key, Direction::Forward), 0);
            swap(&mut bucket.is_locked, 0);
        }
    }
);

global!(
    /// Of the flow whose packets in this direction have this tuple.
    fn slot_of(tuple: &Tuple, direction: Direction) -> u32 {
        let client = Client::of(&match direction {
            Direction::Forward => tuple.from(),
            Direction::Reply => tuple.to(),
        });
        let Some(bucket) = bucket_of(client).filter(|it| it.has(client.tag())) else {
            return NO_SLOT;
        };
        let mut slots = (client.slot(0)..).zip(&bucket.tags);
        let found =
            slots.find(|&(slot, &tag)| tag == client.tag() && holds(slot, tuple, direction));
        found.map_or(NO_SLOT, |(slot, _)| slot)
    }
);

global!(
    fn holds(slot: u32, tuple: &Tuple, direction: Direction) -> bool {
        record_at(slot).is_some_and(|record| match direction {
            Direction::Forward => record
                .key
                .words()
                .iter()
                .zip(tuple.words())
                .all(|(a, b)| *a == b),
            Direction::Reply => {
                record.key.protocol == tuple.protocol && record.flow.answers_to(tuple)
            }
        })
    }
);

global!(
    /// Adds the context's draft, whose replies will have the context's translated tuple. Fails if
    /// another flow has either tuple, or if none in the bucket gives way.
    pub fn add(cx: &mut Context) -> bool {
        let client = Client::of(&cx.key.from());
        let Some(bucket) = bucket_of(client) else {
            return false;
        };
        if !lock(bucket) {
            return false;
        }
        let is_added = (!bucket.has(client.tag()) || makes_way(cx)) && take_a_slot(cx, bucket);
        swap(&mut bucket.is_locked, 0);
        is_added
    }
);

references!(Bucket);

global!(
    fn lock(bucket: &mut Bucket) -> bool {
        (0..LOCK_ATTEMPTS).any(|_| swap(&mut bucket.is_locked, 1) == 0)
    }
);

global!(
    /// Whether the draft's tuples are free, once an expired flow has given them up. A closed flow
    /// does not, since the backend may hold its tuple in TIME-WAIT.
    fn makes_way(cx: &Context) -> bool {
        let slot = slot_of(&cx.translated, Direction::Reply);
        if let Some(Record { key, flow }) = record_at(slot) {
            if !flow.is_expired(key.protocol, cx.now, &cx.settings.timeouts) {
                return false;
            }
            set_tag(slot, 0);
        }
        find(&cx.key).is_none()
    }
);

global!(
    fn take_a_slot(cx: &mut Context, bucket: &mut Bucket) -> bool {
        let client = Client::of(&cx.key.from());
        for _ in 0..WAYS {
            let way = black_box(bucket.next) % WAYS;
            bucket.next = way + 1;
            if bucket.tags.get(way as usize) == Some(&0) || gives_way(cx, client.slot(way)) {
                put(cx, client.slot(way), client.tag());
                return true;
            }
        }
        false
    }
);

global!(
    fn gives_way(cx: &Context, slot: u32) -> bool {
        let record = record_at(slot).filter(|it| it.gives_way(cx.now, &cx.settings.timeouts));
        record
            .map(|it| algorithms::count_out(&mut it.flow))
            .is_some()
    }
);

global!(
    /// A program that still reads the last record can tell by its check, which is right again only
    /// once all else is.
    fn put(cx: &mut Context, slot: u32, tag: u16) {
        let Some(record) = record_at(slot) else {
            return;
        };
        set_tag(slot, 0);
        let check = mem::take(&mut cx.draft.check);
        bpf::copy(&mut record.flow, &cx.draft);
        bpf::copy(&mut record.key, &cx.key);
        (black_box(record).flow.check, cx.draft.check) = (check, check);
        set_tag(slot, tag);
    }
);
