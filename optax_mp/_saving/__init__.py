"""`save_matmuls`: spare memory buys back what checkpointed layers would compute again."""
