//! What a client can observe.

use std::{
    fmt,
    io::{self, ErrorKind},
    net::SocketAddr,
};

use anyhow::{Context, Result, bail, ensure};

use crate::Machine;

/// A server's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the machine that answered.
    pub backend: String,
    /// The client's address, as that machine saw it.
    pub peer: SocketAddr,
}

impl Answer {
    pub(super) fn parse(line: &str) -> Result<Self> {
        let fields = line.trim_end().split_once(' ');
        let (backend, peer) = fields.with_context(|| format!("a garbled answer: {line:?}"))?;
        Ok(Self {
            backend: backend.to_owned(),
            peer: peer.parse()?,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    Answered(Answer),
    /// A reset in reply to a SYN, or ICMP's port unreachable.
    Refused,
    /// An open connection was reset or closed.
    Broken,
    /// Any other ICMP error, or no route.
    Unreachable,
    TimedOut,
    /// A UDP reply or refusal came in the name of an address that was not dialled.
    WrongSource(SocketAddr),
}

impl Outcome {
    pub fn answer(self) -> Result<Answer> {
        match self {
            Self::Answered(answer) => Ok(answer),
            other => bail!("{other}"),
        }
    }

    pub fn answered_by(self, backend: &Machine) -> Result<Answer> {
        match self {
            Self::Answered(answer) if answer.backend == backend.name() => Ok(answer),
            other => bail!("{other}, where {backend} should answer"),
        }
    }

    /// Fails unless this is the outcome `expected`.
    pub fn is(&self, expected: &Self) -> Result<()> {
        ensure!(self == expected, "{self}, instead of {expected}");
        Ok(())
    }

    /// Tells what the network did from a fault of the lab's own.
    pub(super) fn of_error(error: io::Error) -> Result<Self> {
        Ok(match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Broken,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Self::Unreachable,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::TimedOut,
            _ => return Err(error.into()),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answered(Answer { backend, peer }) => {
                write!(f, "answered by {backend}, which saw {peer}")
            }
            Self::Refused => f.write_str("refused"),
            Self::Broken => f.write_str("connection broken"),
            Self::Unreachable => f.write_str("unreachable"),
            Self::TimedOut => f.write_str("timed out"),
            Self::WrongSource(source) => write!(f, "a reply from {source}, which was not dialled"),
        }
    }
}
