"""What every layer above needs: arrays, trees, checked values and guards."""
