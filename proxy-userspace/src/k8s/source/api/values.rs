//! Reads JSON or protobuf as it arrives, a value at a time, so that a list never has to fit into
//! memory.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures::{AsyncBufRead, AsyncBufReadExt as _};
use serde::de::DeserializeOwned;
use serde_json::Deserializer;

/// etcd stores no object above 1.5 MiB, unless it is told to.
const LONGEST_VALUE: usize = 16 << 20;

pub struct Values<R> {
    body: R,
    /// How long the body may be silent.
    patience: Duration,
    buffer: Vec<u8>,
    /// How much of the buffer has been read.
    position: usize,
}

impl<R: AsyncBufRead + Unpin> Values<R> {
    pub fn new(body: R, patience: Duration) -> Self {
        Self {
            body,
            patience,
            buffer: Vec::new(),
            position: 0,
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(self.try_next().await??)
    }

    /// The inner error is for a value that is no `T`. That value is then still the next one.
    pub async fn try_next<T: DeserializeOwned>(&mut self) -> Result<serde_json::Result<T>> {
        loop {
            let mut rest = &self.buffer[self.position..];
            // A number that is cut short would count as wrong, not as unfinished.
            while let [start @ .., b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E'] = rest {
                rest = start;
            }
            let mut values = Deserializer::from_slice(rest).into_iter();
            match values.next() {
                Some(Ok(value)) => {
                    self.position += values.byte_offset();
                    return Ok(Ok(value));
                }
                Some(Err(error)) if !error.is_eof() => return Ok(Err(error)),
                _ => ensure!(self.receive().await?, "the answer ends too early"),
            }
        }
    }

    pub async fn has_ended(&mut self) -> Result<bool> {
        Ok(self.peek().await?.is_none())
    }

    /// Skips `mark` if it comes next.
    pub async fn skip(&mut self, mark: u8) -> Result<bool> {
        let is_next = self.peek().await? == Some(mark);
        self.position += usize::from(is_next);
        Ok(is_next)
    }

    pub async fn expect(&mut self, mark: u8) -> Result<()> {
        if !self.skip(mark).await? {
            bail!("the answer lacks a {:?}", char::from(mark));
        }
        Ok(())
    }

    /// Within an array or an object: whether another member comes before its `end`.
    pub async fn has_more_before(&mut self, end: u8) -> Result<bool> {
        self.skip(b',').await?;
        Ok(!self.skip(end).await?)
    }

    /// The next `most` bytes, or all that are left. They stay the next.
    pub async fn ahead(&mut self, most: usize) -> Result<&[u8]> {
        while self.buffer.len() - self.position < most && self.receive().await? {}
        let rest = &self.buffer[self.position..];
        Ok(&rest[..most.min(rest.len())])
    }

    pub async fn take(&mut self, length: usize) -> Result<&[u8]> {
        ensure!(
            self.ahead(length).await?.len() == length,
            "the answer ends too early"
        );
        self.position += length;
        Ok(&self.buffer[self.position - length..self.position])
    }

    async fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let rest = self.buffer[self.position..].trim_ascii_start();
            self.position = self.buffer.len() - rest.len();
            if let Some(&byte) = rest.first() {
                return Ok(Some(byte));
            }
            if !self.receive().await? {
                return Ok(None);
            }
        }
    }

    /// Returns whether more has come.
    async fn receive(&mut self) -> Result<bool> {
        self.buffer.drain(..self.position);
        self.position = 0;
        ensure!(
            self.buffer.len() < LONGEST_VALUE,
            "an object is above {} MiB",
            LONGEST_VALUE >> 20
        );
        let chunk = tokio::time::timeout(self.patience, self.body.fill_buf()).await;
        let chunk = chunk.map_err(|_| anyhow!("nothing has come for {:?}", self.patience))??;
        self.buffer.extend_from_slice(chunk);
        let length = chunk.len();
        self.body.consume_unpin(length);
        Ok(length > 0)
    }
}
