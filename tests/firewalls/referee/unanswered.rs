//! Has a pod send datagrams that nobody answers while the rules change. Sluice promotes such a flow,
//! although netfilter would judge each of its datagrams as new.

use std::{
    net::UdpSocket,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use lab::{Family, eventually};

use super::{Difference, Referee};
use crate::{
    observe::{Fate, Kind, Probe, Story},
    world::IGNORED,
};

const BURST: u64 = 50;
const PAUSE: Duration = Duration::from_millis(10);

pub struct Stream<'a> {
    referee: &'a Referee,
    probe: Probe,
    /// One in each world. They are not connected, so that a refusal costs no later datagram.
    sockets: Vec<UdpSocket>,
}

impl<'a> Stream<'a> {
    /// Returns once Sluice has promoted the flow.
    pub fn begin(referee: &'a Referee, probe: Probe) -> Result<Self> {
        let path = &probe.path;
        let from = (Family::of(path.to.ip()).unspecified(), referee.new_port());
        let sockets = (referee.worlds.iter())
            .map(|world| (world.machine(path.client)).enter(|| Ok(UdpSocket::bind(from)?)))
            .collect::<Result<_>>()?;
        let stream = Self {
            referee,
            probe,
            sockets,
        };
        let shortcuts = || referee.worlds[0].node().counter("shortcut_tc");
        eventually("an unanswered flow is promoted", || {
            let before = shortcuts()?;
            stream.send_burst()?;
            let fast = shortcuts()? - before;
            ensure!(fast > BURST / 2, "{fast} datagrams took the fast path");
            Ok(())
        })?;
        Ok(stream)
    }

    /// Goes on sending during `work`.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (sockets, to) = (&self.sockets, self.probe.path.to);
        thread::scope(|scope| {
            let (_working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                    // What becomes of these is not compared.
                    for socket in sockets {
                        let _ = socket.send_to(&IGNORED, to);
                    }
                }
            });
            work()
        })
    }

    /// Compares how much of a burst arrives, with each `patience` until that is the same.
    pub fn compare(&self, patience: &[Duration]) -> Result<Option<Difference>> {
        let (family, worlds) = (Family::of(self.probe.path.to.ip()), &self.referee.worlds);
        let ignored = || anyhow::Ok([worlds[0].ignored(family)?, worlds[1].ignored(family)?]);
        let mut arrived = [0; 2];
        for &patience in patience {
            let before = ignored()?;
            self.send_burst()?;
            thread::sleep(patience);
            let after = ignored()?;
            arrived = [0, 1].map(|world| after[world] - before[world]);
            if arrived[0] == arrived[1] {
                (self.referee.streams_barred).update(|count| count + usize::from(arrived[0] == 0));
                return Ok(None);
            }
        }
        Ok(Some(Difference {
            probe: self.probe.clone(),
            stories: arrived.map(|count| Story(vec![Fate::Arrived(count)])),
        }))
    }

    fn send_burst(&self) -> Result<()> {
        for socket in &self.sockets {
            for _ in 0..BURST {
                socket.send_to(&IGNORED, self.probe.path.to)?;
            }
        }
        Ok(())
    }
}

/// Takes the probe for an unanswered flow out of `probes`, if there is one.
pub fn take_probe(probes: &mut Vec<Probe>) -> Option<Probe> {
    let place = probes.iter().position(|it| it.kind == Kind::Unanswered)?;
    Some(probes.remove(place))
}
