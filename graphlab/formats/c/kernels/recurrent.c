/* One direction of an LSTM, a GRU or a simple RNN. An earlier layer has computed W x + b for all steps at once, so
 * `x` is [steps, batch, gates, hidden]. The result is [steps + 2, batch, hidden]: each step's h, the last h, the last c.
 *
 * `weight` is R, packed as [gate][panel][hidden][RECURRENT_PANEL]. `extra` has an LSTM's peepholes or a GRU's inner
 * bias, and `initial` has h and c. */
#define RECURRENT_PANEL 64

struct recurrent {
    int steps, batch, hidden, is_reversed;
    int couples_gates, resets_after_product, uses_relu; /* for the LSTM, the GRU and the RNN */
    float limit;                                        /* of each activation's argument */
};
enum cell { LSTM, GRU, RNN };

/* product = R h, for one gate. */
KERNEL void multiply_state(float *product, const float *h, const float *weight, int gate, int hidden) {
    enum { VECTORS = RECURRENT_PANEL / LANES };
    const size_t panel_count = (hidden + RECURRENT_PANEL - 1) / RECURRENT_PANEL;
    weight += gate * panel_count * hidden * RECURRENT_PANEL;
    for (int first = 0; first < hidden; first += RECURRENT_PANEL) {
        vec sum[VECTORS] = {{0}};
        for (int k = 0; k < hidden; k++, weight += RECURRENT_PANEL)
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[v] += h[k] * load(weight + v * LANES, LANES);
        memcpy(product + first, sum, sizeof sum);
    }
}

#define EACH_UNIT for (int i = 0, left = p->hidden; left > 0; i += LANES, left -= LANES)
#define GATE_INPUT(gate) load(x + (gate) * p->hidden + i, left)
#define PRODUCT(gate) load(products[gate] + i, left)
#define EXTRA(gate) load(extra + (gate) * p->hidden + i, left)
#define LIMITED(function, argument) function##_of(clamp(argument, -p->limit, p->limit), 0, 0)

/* Advances h and c by one step. The gates are in ONNX's order: i, o, f, c for the LSTM and z, r, h for the GRU. */
INLINE void step_cell(const enum cell cell, float *h, float *c, const float *x, const float *weight,
                      const float *extra, const struct recurrent *p) {
    float products[4][MAX_HIDDEN + RECURRENT_PANEL];
    const int gate_count = cell == LSTM ? 4 : cell == RNN ? 1 : 2 + p->resets_after_product;
    for (int gate = 0; gate < gate_count; gate++) multiply_state(products[gate], h, weight, gate, p->hidden);
    if (cell == GRU && !p->resets_after_product) {
        EACH_UNIT store(products[3] + i, LIMITED(sigmoid, GATE_INPUT(1) + PRODUCT(1)) * load(h + i, left), left);
        multiply_state(products[2], products[3], weight, 2, p->hidden);
    }
    EACH_UNIT {
        vec first = GATE_INPUT(0) + PRODUCT(0), output;
        if (cell == LSTM) {
            vec memory = load(c + i, left), input = LIMITED(sigmoid, first + EXTRA(0) * memory);
            vec forget = p->couples_gates ? 1 - input : LIMITED(sigmoid, GATE_INPUT(2) + PRODUCT(2) + EXTRA(2) * memory);
            memory = forget * memory + input * LIMITED(tanh, GATE_INPUT(3) + PRODUCT(3));
            output = LIMITED(sigmoid, GATE_INPUT(1) + PRODUCT(1) + EXTRA(1) * memory) * tanh_of(memory, 0, 0);
            store(c + i, memory, left);
        } else if (cell == GRU) {
            vec update = LIMITED(sigmoid, first), recurrence = PRODUCT(2) + EXTRA(0);
            if (p->resets_after_product) recurrence *= LIMITED(sigmoid, GATE_INPUT(1) + PRODUCT(1));
            output = (1 - update) * LIMITED(tanh, GATE_INPUT(2) + recurrence) + update * load(h + i, left);
        } else {
            output = p->uses_relu ? clamp(first, 0, p->limit) : LIMITED(tanh, first);
        }
        store(h + i, output, left);
    }
}

/* The steps after a sequence's length are zeros. So are the last states of an empty one, as in ONNX Runtime. */
INLINE void run_cell(const enum cell cell, float *y, const float *x, const float *weight, const float *extra,
                     const float *initial, const float *lengths, const struct recurrent *p) {
    const size_t hidden = p->hidden, plane = p->batch * hidden, gate_count = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
    memset(y, 0, (p->steps + 2) * plane * sizeof *y);
    for (size_t item = 0; item < (size_t)p->batch; item++) {
        if (!(lengths[item] >= 0 && lengths[item] <= p->steps)) status |= INDEX_OUT_OF_RANGE;
        if (!(lengths[item] > 0 && lengths[item] <= p->steps)) continue;
        const int length = lengths[item];
        float *h = y + p->steps * plane + item * hidden, *c = h + plane;
        memcpy(h, initial + item * hidden, hidden * sizeof *h);
        if (cell == LSTM) memcpy(c, initial + plane + item * hidden, hidden * sizeof *c);
        for (int count = 0; count < length; count++) {
            size_t offset = (p->is_reversed ? length - 1 - count : count) * plane + item * hidden;
            step_cell(cell, h, c, x + offset * gate_count, weight, extra, p);
            memcpy(y + offset, h, hidden * sizeof *h);
        }
    }
}

#define RECURRENT(name, cell)                                                                                  \
    KERNEL void name(float *y, const float *x, const float *weight, const float *extra, const float *initial, \
                     const float *lengths, const struct recurrent *p) {                                        \
        run_cell(cell, y, x, weight, extra, initial, lengths, p);                                              \
    }
