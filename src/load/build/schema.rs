//! Lets a table's schema see its batches, one after the other.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::catalog::Shape;
use crate::error::Result;
use crate::load::Lane;
use crate::log::frame::Record;
use crate::model::schema::Schema;
use crate::telemetry::metrics;

/// The first batch with a field chooses its column's type, however the builds overtake each other.
#[derive(Default)]
pub struct Turns {
    latest: Option<oneshot::Receiver<()>>,
}

pub struct Turn {
    earlier: Option<oneshot::Receiver<()>>,
    done: oneshot::Sender<()>,
}

impl Turns {
    pub fn next(&mut self) -> Turn {
        let (done, latest) = oneshot::channel();
        Turn { earlier: self.latest.replace(latest), done }
    }
}

impl Turn {
    /// Runs `work` once every earlier turn has been taken. `None` if one of them was given up.
    pub async fn take<T>(self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        if let Some(earlier) = self.earlier
            && earlier.await.is_err()
        {
            return Ok(None);
        }
        let outcome = work.await?;
        _ = self.done.send(());
        Ok(Some(outcome))
    }
}

/// Lets the table's schema see these records, which are known to leave the schema `unchanged` as it is.
pub async fn evolve(lane: &Lane, records: &[Record<'_>], unchanged: Option<&Schema>) -> Result<Arc<Shape>> {
    let state = &lane.state;
    let see_records = |schema: &Schema| match unchanged == Some(schema) {
        true => schema.clone(),
        false => state.env.cpu.block(|| schema.after(records.iter().map(Record::doc), state.config.max_columns)),
    };
    let (old, new) = lane.table.evolve(&state.log, see_records).await?;
    let namespace = lane.source.namespace.as_str();
    for column in &new.schema.columns {
        match old.schema.column(column.id) {
            None => metrics::SCHEMA_CHANGES.add([namespace, "added"], 1),
            Some(before) if before.kind != column.kind => {
                tracing::info!("{namespace}: the column {} widens to {}", column.name, column.kind);
                metrics::SCHEMA_CHANGES.add([namespace, "widened"], 1);
            }
            Some(_) => {}
        }
    }
    Ok(new)
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use futures::future::join_all;
    use parking_lot::Mutex;

    use super::*;
    use crate::error::Error;

    #[test]
    fn turns_are_taken_in_order_and_none_after_one_that_failed() {
        let (mut turns, taken) = (Turns::default(), &Mutex::new(Vec::new()));
        let take = |number| {
            turns.next().take(async move {
                taken.lock().push(number);
                if number == 2 { Err(Error::retry("failed")) } else { Ok(number) }
            })
        };
        let in_order: Vec<_> = (0..5).map(take).collect();

        let outcomes = block_on(join_all(in_order.into_iter().rev()));

        assert_eq!(*taken.lock(), [0, 1, 2]);
        let outcomes: Vec<_> = outcomes.into_iter().rev().map(Result::ok).collect();
        assert_eq!(outcomes, [Some(Some(0)), Some(Some(1)), None, Some(None), Some(None)]);
    }
}
