// TFLite's output stage for right shifts, with a bug, and a test bench that feeds it qtool's files.
// Compile with -DFIXED to mend the bug.

module output_stage #(parameter signed [31:0] OFFSET = 0) (
    input signed [31:0] accumulator, bias, multiplier, shift,
    output signed [7:0] code
);
    wire signed [31:0] sum = accumulator + bias;
    wire signed [63:0] product = sum * multiplier + 64'sd1073741824;
    wire signed [31:0] high = product >>> 31;
`ifdef FIXED
    wire signed [31:0] half = (1 <<< shift) >>> 1;
    wire signed [31:0] scaled = high < 0 ? -((half - high) >>> shift) : (high + half) >>> shift;
`else
    wire signed [31:0] scaled = high >>> shift;  // the bug: this shift does not round
`endif
    wire signed [31:0] moved = scaled + OFFSET;
    assign code = moved > 127 ? 8'sd127 : moved < -128 ? 8'sh80 : moved[7:0];
endmodule

module bench;
    parameter VALUES = 1, CHANNELS = 1, OFFSET = 0;
    reg [31:0] accumulators [0:VALUES-1];
    reg [31:0] biases [0:CHANNELS-1], multipliers [0:CHANNELS-1], shifts [0:CHANNELS-1];
    reg [7:0] golden [0:VALUES-1], codes [0:VALUES-1];
    wire [7:0] code;
    integer i, wrong = 0;

    output_stage #(OFFSET) stage (
        accumulators[i], biases[i % CHANNELS], multipliers[i % CHANNELS], shifts[i % CHANNELS], code
    );

    initial begin
        $readmemh("accumulators.hex", accumulators);
        $readmemh("bias.hex", biases);
        $readmemh("multiplier.hex", multipliers);
        $readmemh("shift.hex", shifts);
        $readmemh("golden.hex", golden);
        for (i = 0; i < VALUES; i = i + 1) begin
            #1 codes[i] = code;
            wrong = wrong + (code !== golden[i]);
        end
        $writememh("dump.hex", codes);
        $display("%0d of %0d codes differ from the golden ones", wrong, VALUES);
    end
endmodule
