//! Recent answers. Callers that want the same one at the same time share a single call.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();
/// Short, because a restore can make a disk of the same name in another zone.
const LIFETIME: Duration = Duration::from_secs(30);

type Slot<V> = Arc<OnceCell<(V, Instant)>>;

pub struct Cache<K, V>(Mutex<LruCache<K, Slot<V>>>);

impl<K: Clone + Eq + Hash, V: Clone> Cache<K, V> {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }

    /// Failures are not kept.
    pub async fn get_or<E>(&self, key: &K, ask: impl Future<Output = Result<V, E>>) -> Result<V, E> {
        let slot = {
            let mut slots = self.0.lock();
            let slot = slots.get_or_insert_mut(key.clone(), Slot::default);
            if slot.get().is_some_and(|(_, at)| at.elapsed() >= LIFETIME) {
                *slot = Slot::default();
            }
            slot.clone()
        };
        let (value, _) = slot.get_or_try_init(|| async { Ok::<_, E>((ask.await?, Instant::now())) }).await?;
        Ok(value.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn answers_are_shared_expire_and_are_bounded_in_number() {
        let cache = Cache::new();
        let slowly = async |answer: Result<u8, ()>| {
            tokio::time::sleep(Duration::from_millis(1)).await;
            answer
        };
        assert_eq!(cache.get_or(&0, slowly(Err(()))).await, Err(()));
        assert_eq!(
            tokio::join!(cache.get_or(&0, slowly(Ok(1))), cache.get_or(&0, async { Ok::<_, ()>(2) })),
            (Ok(1), Ok(1))
        );
        tokio::time::advance(LIFETIME).await;
        assert_eq!(cache.get_or(&0, slowly(Ok(3))).await, Ok(3));
        for key in 1..=CAPACITY.get() {
            cache.get_or(&key, async { Ok::<_, ()>(0) }).await.unwrap();
        }
        assert_eq!(cache.get_or(&0, slowly(Ok(4))).await, Ok(4));
    }
}
